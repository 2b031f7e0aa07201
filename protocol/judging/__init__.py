"""Recruiting testers, planning their tasks and judging their reports.

Importing this package registers the built-in rules. `jury.py` is the default judge, and
docs/judging.md explains the method.
"""

from fedjury.protocol.judging import jury, plan, published, recruit

__all__ = ["jury", "plan", "published", "recruit"]
