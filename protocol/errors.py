"""The kinds of failure that are not our own bugs."""


class FedjuryError(Exception):
    """Something that an operator can mend. The message names the cause and the remedy."""


class InvalidError(FedjuryError):
    """Bytes or a value that break the protocol: the sender's fault, never the receiver's."""


class PermanentError(FedjuryError):
    """Trying again cannot help while the daemon runs, so nothing retries it."""
