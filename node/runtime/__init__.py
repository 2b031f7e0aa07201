"""What every part of a node runs on: the clock, tasks, the log and retries."""
