"""The four kinds of rule that a job names, and the table that resolves them to code.

A rule is a frozen value whose fields are its parameters. Its methods are pure and give the same
bits on every machine: no BLAS, no libm, no library's random stream.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

import msgspec

from fedjury.protocol.errors import PermanentError
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.job import Participant, Rule

Kind = Literal["recruit", "plan", "judge", "average"]
R = TypeVar("R", bound=type)


class Recruiter(Protocol):
    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        """Choose the round's testers from the pool, keeping its order."""


class Planner(Protocol):
    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Participant],
        seed: bytes,
    ) -> tuple[Task, ...]:
        """List the models to test. There are no candidates in the last round."""


class Judge(Protocol):
    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        """Weigh one round's evidence."""


_BUILT_IN = ("fedjury.protocol.judging", "fedjury.protocol.aggregation.averaging")
_TABLE: dict[tuple[Kind, str, int], type] = {}


def register(kind: Kind, name: str, version: int = 1) -> Callable[[R], R]:
    """Class decorator that lets jobs name a rule."""

    def add(rule: R) -> R:
        _TABLE[kind, name, version] = rule
        return rule

    return add


def _installed(kind: Kind) -> dict[tuple[str, int], type]:
    for module in _BUILT_IN:
        importlib.import_module(module)
    return {(name, version): rule for (of, name, version), rule in _TABLE.items() if of == kind}


def newest(kind: Kind, name: str, params: dict[str, Any] | None = None) -> Rule:
    """Name the latest installed version of a rule. Raises PermanentError."""
    version = max((version for known, version in _installed(kind) if known == name), default=1)
    rule = Rule(name, version, params or {})
    resolve(kind, rule)
    return rule


def resolve(kind: Kind, rule: Rule) -> Any:
    """Build the rule that a job names. Raises PermanentError."""
    installed = _installed(kind)
    if (rule.name, rule.version) not in installed:
        known = ", ".join(f"{name} {version}" for name, version in sorted(installed))
        raise PermanentError(
            f"the {kind} rule {rule.name!r}, version {rule.version}, is not installed here; "
            f"install it or choose from: {known}"
        )
    try:
        return msgspec.convert(rule.params, installed[rule.name, rule.version])
    except msgspec.ValidationError as error:
        raise PermanentError(
            f"the {kind} rule {rule.name!r} has a bad parameter: {error}"
        ) from None
