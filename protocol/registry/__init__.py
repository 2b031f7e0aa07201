"""The registry contract in Python: the state that its entries add up to, and its rules."""

from fedjury.protocol.registry.rules import Registry, by_call
from fedjury.protocol.registry.state import JobEntry, JobState, Member, QuorumCertificate

__all__ = ["JobEntry", "JobState", "Member", "QuorumCertificate", "Registry", "by_call"]
