"""Thin entry points: the demo, contract compilation, measurements and reproductions."""
