"""Training and testing with torch, for any workload."""
