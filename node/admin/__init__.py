"""What an operator asks of a node, and how the request reaches it."""
