"""The registry contract, its client and the embedded chain."""
