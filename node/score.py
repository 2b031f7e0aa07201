"""Judging evaluation reports from any system, with the rules that a federation uses."""

import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from fedjury.protocol import rules
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Tally, Task, TaskKind, Verdict
from fedjury.protocol.job import Metric
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.table import Table

COLUMNS = ("round", "tester", "task", "kind", "examples", "correct")
KINDS = ("global", "loo", "solo", "probe")
MAX_BYTES = 100 << 20
MAX_EXAMPLES = 10**15
MAX_LOSS = 16

ACCURACY = Metric("accuracy", 1, 1, True)
LOSS = Metric("loss", MAX_LOSS << 16, 1 << 16, False)

Key = tuple[str, str]
"""A task's kind and name."""
GLOBAL: Key = ("global", "")


@dataclass(frozen=True, slots=True)
class Result:
    """One tester's result on one model. Raises FedjuryError if it cannot be one."""

    round: int
    tester: str
    task: str
    """The trainer, for a `loo` or `solo` task; else any name."""
    kind: str
    examples: int
    correct: int
    loss: float | None = None
    """The mean cross-entropy."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise FedjuryError(f"the kind {self.kind[:40]!r} is unknown; use {', '.join(KINDS)}")
        if not self.tester or not (self.task or self.kind == "global"):
            raise FedjuryError("the tester or the task has no name; give it one")
        if not 0 <= self.correct <= self.examples <= MAX_EXAMPLES:
            raise FedjuryError(
                f"{self.correct} correct of {self.examples} examples is impossible; "
                "mend it, or remove that tester's rows"
            )
        if any(count % 1 for count in (self.round, self.examples, self.correct)):
            raise FedjuryError("round, examples and correct must be whole numbers; give counts")
        if self.loss is not None and self.loss < 0:
            raise FedjuryError(f"the loss {self.loss:g} is negative; give the mean cross-entropy")

    @property
    def key(self) -> Key:
        return GLOBAL if self.kind == "global" else (self.kind, self.task)

    @property
    def has_loss(self) -> bool:
        return self.loss is not None and not math.isnan(self.loss)


@dataclass(frozen=True)
class ScoredRound:
    verdict: Verdict
    """Its `quality` is that of the round's `global` task."""
    notes: tuple[str, ...]
    """What was not used in full, and why."""


def read_reports(path: Path) -> Iterator[Result]:
    """Raises FedjuryError, naming the line."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise FedjuryError(f"{path} is over {MAX_BYTES >> 20} MiB; score fewer rounds at a time")
    table = Table(path, COLUMNS)
    has_loss = table.has("loss")
    for row in table.rows():
        round, examples, correct = map(row.integer, ("round", "examples", "correct"))
        if round is None or examples is None or correct is None:
            raise row.error("round, examples or correct is empty; fill it in, or remove the line")
        tester, task, kind = row.text("tester"), row.text("task"), label_key(row.text("kind"))
        loss = row.number("loss") if has_loss else None
        try:
            yield Result(round, tester, task, kind, examples, correct, loss)
        except FedjuryError as error:
            raise row.error(str(error)) from None


def score(
    reports: str | os.PathLike[str] | Iterable[Result], judge: str = "jury"
) -> list[ScoredRound]:
    """Judge each round in turn, carrying reputation forward. Raises FedjuryError.

    `reports` is a CSV file or its rows, in any order; `judge` names an installed rule.
    """
    rule: rules.Judge = rules.resolve("judge", rules.newest("judge", judge))
    results = read_reports(Path(reports)) if isinstance(reports, str | os.PathLike) else reports
    rounds: dict[int, dict[str, dict[Key, Result]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        if rounds[int(result.round)][result.tester].setdefault(result.key, result) != result:
            raise FedjuryError(
                f"in round {result.round}, {result.tester} has two different results for "
                f"{_describe(result.key)}; remove one"
            )
    standing, scored = Standing(), []
    for round, by_tester in sorted(rounds.items()):
        evidence, notes = _evidence(round, by_tester)
        standing, verdict = rule.judge(standing, evidence)
        notes += [f"{name}: {why}" for name, why in verdict.capped_testers.items()]
        scored.append(ScoredRound(verdict, tuple(notes)))
    return scored


def _describe(key: Key) -> str:
    return "the global task" if key == GLOBAL else f"the {key[0]} task {key[1]}"


def _order(key: Key) -> tuple[int, list[tuple[str, float]], str]:
    """By kind, then by name with numbers as numbers: probes are taken to rise in noise."""
    parts = re.findall(r"(\D*)(\d+(?:\.\d+)?|$)", key[1].casefold())
    return KINDS.index(key[0]), [(text, float(number or 0)) for text, number in parts], key[1]


def _complete(
    round: int, by_tester: Mapping[str, Mapping[Key, Result]], notes: list[str]
) -> tuple[list[Key], dict[str, list[Result]]]:
    """The tasks that most testers did, and the reports that have them all."""
    reported = Counter(key for results in by_tester.values() for key in results)
    keys = sorted((key for key, n in reported.items() if 2 * n >= len(by_tester)), key=_order)
    if GLOBAL not in keys:
        raise FedjuryError(f"in round {round}, most testers have no row of kind global; add them")
    rare = sorted(reported.keys() - set(keys), key=_order)
    notes += [f"{_describe(key)} is left out: most testers did not report it" for key in rare]
    reports, gaps = {}, []
    for tester, results in sorted(by_tester.items()):
        own = {key: result for key, result in results.items() if result.examples}
        if GLOBAL in own:
            # A site need not test its own update, since its word on that would not decide anything.
            own = {("loo", tester): own[GLOBAL], ("solo", tester): own[GLOBAL]} | own
        if missing := next((key for key in keys if key not in own), None):
            gaps.append(f"{tester} has no result for {_describe(missing)}")
        else:
            reports[tester] = [own[key] for key in keys]
    if len(gaps) > len(reports):
        raise FedjuryError(
            f"in round {round}, most reports are incomplete ({gaps[0]}); "
            "every tester must test the same models"
        )
    notes += [f"{gap}, so its report is left out" for gap in gaps]
    return keys, reports


def _losses(reports: Mapping[str, list[Result]], notes: list[str]) -> dict[str, list[float]]:
    """The usable reports' losses, or none. A minority must not be able to switch loss off."""
    known = {
        tester: [result.loss or 0.0 for result in report if result.has_loss]
        for tester, report in reports.items()
    }
    lacking = [tester for tester, own in known.items() if len(own) < 0.8 * len(reports[tester])]
    if 3 * len(lacking) >= len(reports):
        if any(known.values()):
            notes.append(f"loss is not used: {len(lacking)} of {len(reports)} testers lack it")
        return {}
    losses = {}
    for tester, report in reports.items():
        if tester in lacking:
            notes.append(f"{tester} lacks the loss that the others give, so its report is left out")
            continue
        if len(known[tester]) < len(report):
            notes.append(f"{tester} lacks some losses; its median loss stands in for them")
        usual = statistics.median(known[tester])
        losses[tester] = [(result.loss or 0.0) if result.has_loss else usual for result in report]
    if any(own[0] > MAX_LOSS for own in losses.values()):
        notes.append(f"losses over {MAX_LOSS} count as {MAX_LOSS}")
    return losses


def _evidence(
    round: int, by_tester: Mapping[str, Mapping[Key, Result]]
) -> tuple[Evidence, list[str]]:
    notes: list[str] = []
    keys, reports = _complete(round, by_tester, notes)
    if len(reports) < 3 or len(keys) < 4:
        notes.append("there are too few testers or models to tell who lies")
    losses = _losses(reports, notes)
    if losses:
        reports = {tester: reports[tester] for tester in losses}

    def tallies(tester: str) -> Iterator[Tally]:
        for place, result in enumerate(reports[tester]):
            examples, sums = int(result.examples), [int(result.correct)]
            if losses:
                sums.append(int(min(losses[tester][place], MAX_LOSS) * LOSS.scale * examples))
            yield Tally(examples, tuple(sums))

    trainers = sorted({name for kind, name in keys if kind in ("loo", "solo")})
    evidence = Evidence(
        round=round,
        seed=digest("score", round),
        roster=(),
        metrics=(ACCURACY, LOSS) if losses else (ACCURACY,),
        candidates=tuple(Candidate(name, 1) for name in trainers),
        tasks=tuple(Task(cast(TaskKind, kind), name) for kind, name in keys),
        reports={tester: tuple(tallies(tester)) for tester in reports},
    )
    return evidence, notes
