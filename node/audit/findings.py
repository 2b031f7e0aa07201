"""What an audit finds wrong, and what it therefore could not check."""

from collections.abc import Iterable
from typing import Literal

from fedjury.protocol.codec import Value

Kind = Literal["missing", "altered", "false"]
"""A copy is missing or altered. What is false was duly signed, and its signers broke the rules."""

Artifact = Literal[
    "chain block",
    "store",
    "key",
    "job",
    "update",
    "update letter",
    "commitment",
    "report",
    "letter",
    "close",
    "record",
    "verdict",
    "global model",
    "provenance",
    "final figures",
    "proof of a fault",
    "data version",
    "example",
]
"""As `--json` gives them, where "letter" stands for a signed message."""

EXIT_ALTERED = 3
EXIT_MISSING = 4


class Finding(Value, frozen=True):
    kind: Kind
    artifact: Artifact
    name: str
    """Its hash, its block's number or its file."""
    job: bytes | None
    round: int | None
    """0 stands for the job's start."""
    member: str
    """Who made the artifact. That alone is no blame."""
    answerable: tuple[str, ...]
    """Whose copy is altered, who had to keep what is missing, or who signed what is false."""
    detail: str


class Unchecked(Value, frozen=True, omit_defaults=False):
    """A step that a finding made impossible. Nobody is blamed for it."""

    job: bytes | None
    round: int | None
    what: str


class Findings:
    def __init__(self) -> None:
        self.found: list[Finding] = []
        self.unchecked: list[Unchecked] = []
        self.notes: list[str] = []
        """Worth knowing, and no discrepancy."""
        self._seen: set[object] = set()

    def add(
        self,
        kind: Kind,
        artifact: Artifact,
        name: str,
        detail: str,
        answerable: Iterable[str],
        job: bytes | None = None,
        round: int | None = None,
        member: str = "",
    ) -> None:
        """One copy that serves several rounds is named once, with the first."""
        answerable = tuple(dict.fromkeys(answerable))
        finding = Finding(kind, artifact, name, job, round, member, answerable, detail)
        mark = (kind, name, answerable) if name and kind != "false" else finding
        if mark not in self._seen:
            self._seen.add(mark)
            self.found.append(finding)

    def skip(self, job: bytes | None, round: int | None, what: str) -> None:
        self.unchecked.append(Unchecked(job, round, what))

    @property
    def exit_code(self) -> int:
        if any(finding.kind != "missing" for finding in self.found):
            return EXIT_ALTERED
        return EXIT_MISSING if self.found or self.unchecked else 0
