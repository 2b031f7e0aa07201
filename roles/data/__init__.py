"""Reading a site's data. Nothing here imports torch."""
