"""The daemon that a member runs, its command line and the in-process harness."""
