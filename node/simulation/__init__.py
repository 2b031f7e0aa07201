"""Scenarios: the real round on many in-process nodes, with planted cheats and a known truth.

docs/simulation.md shows how to write one.
"""
