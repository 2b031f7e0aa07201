"""Real daemons put through crashes, partitions, full disks and wrong clocks. Linux only."""
