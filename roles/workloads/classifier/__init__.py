"""The built-in workload."""
