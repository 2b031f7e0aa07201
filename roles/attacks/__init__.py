"""Dishonest behaviour, for demos, tests and research. Honest code imports nothing from here."""
