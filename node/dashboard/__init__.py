"""A site's read-only view of its federation: served by the daemon, or written to one file."""
