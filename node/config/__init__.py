"""A node's home: its settings and keys."""
