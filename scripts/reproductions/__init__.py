"""Experiments on simulated federations. docs/simulation.md has their results."""
