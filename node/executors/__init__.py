"""Where a node has its heavy work done, away from its event loop and its keys."""
