"""Scenarios: the real round on many in-process nodes, with attackers and a known truth.

docs/simulation.md shows how to write one.
"""
