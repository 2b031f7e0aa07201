"""Model files on disk. Needs no torch."""
