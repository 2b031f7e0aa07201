"""The measures behind `scripts/bench.py`. docs/performance.md gives their method."""
