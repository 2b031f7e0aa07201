"""Recruiting testers, planning their tasks and judging their reports.

Importing this package registers the built-in rules. docs/judging.md explains the method.
"""

from fedjury.protocol.judging import jury, plan, private, published, recruit

__all__ = ["jury", "plan", "private", "published", "recruit"]
