"""What the trainer and the tester need of torch, for any workload."""
