"""Looking after a home: backing it up, restoring it, and finding what is wrong with it."""
