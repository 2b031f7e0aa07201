"""A federation on this machine: its homes and its daemon processes. Nothing here imports torch."""
