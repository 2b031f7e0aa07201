"""Putting a trained model to use: export, prediction and monitoring."""
