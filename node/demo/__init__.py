"""A federation of real daemon processes on this machine."""
