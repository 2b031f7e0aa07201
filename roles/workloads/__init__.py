"""The built-in workloads, and finding the one that a job names."""
