"""What privacy costs in accuracy, and attacks on it. docs/privacy.md gives the results."""
