"""Rules and adversaries that a site's own operator has installed."""

from collections.abc import Iterable

from fedjury.roles.adversary import Adversary
from fedjury.roles.plugins import load_class, load_module


def load_rules(sources: Iterable[str]) -> None:
    """Run each file or module, so that its rules register themselves. Raises FedjuryError."""
    for source in sources:
        load_module(source)


def adversary(reference: str) -> Adversary:
    """Build the one named by "file.py:Class" or "module:Class"; with no name, an honest site's."""
    if not reference:
        return Adversary()
    kind: type[Adversary] = load_class(reference, Adversary)
    return kind()
