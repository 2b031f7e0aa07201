"""Figures and states in the words that the pages use."""

import datetime
import math
from dataclasses import dataclass

from fedjury.node.dashboard.snapshot import JobSnapshot
from fedjury.node.dashboard.timeline import RoundSpan, Timeline
from fedjury.protocol.job import Metric

STEPS = ("Train", "Test", "Judge", "Record")


def is_share(metric: Metric) -> bool:
    """Whether the metric is a part of the examples, and so reads best as a percentage."""
    return metric.name.endswith("accuracy") or metric.ceiling == metric.scale == 1


def label(metric: Metric) -> str:
    return metric.name.replace("_", " ")


def figure(value: float, metric: Metric) -> str:
    return percent(value) if is_share(metric) else _significant(value, 3)


def percent(share: float) -> str:
    """Only all is 100%, and only none is 0%."""
    if 0.9995 <= share < 1:
        return ">99.9%"
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def tick(value: float, metric: Metric) -> str:
    return f"{100 * value:g}%" if is_share(metric) else f"{value:,g}"


def gain(value: float, metric: Metric) -> str:
    """A difference; in percentage points if the metric is a share."""
    size = f"{100 * abs(value):.2f}" if is_share(metric) else _significant(abs(value), 2)
    return size if not size.strip("0.") else "+−"[value < 0] + size


def _significant(value: float, digits: int) -> str:
    magnitude = math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(7, max(0, digits - 1 - magnitude))}f}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:].removesuffix('.')}."


def rounds(span: RoundSpan, timeline: Timeline) -> str:
    """The final test has a number too, but a job of 8 rounds should not speak of a ninth."""
    if timeline.rounds[span.last - 1].only_tests:
        return "The final test" if span.first == span.last else f"Round {span.first} to the end"
    if span.first == span.last:
        return f"Round {span.first}"
    return f"Rounds {span.first} to {span.last}"


def timestamp(seconds: float) -> str:
    """The ledger's host chooses the time of a block, and may choose nonsense."""
    try:
        when = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    except (OverflowError, ValueError, OSError):
        return "an impossible time"
    return f"{when.day} {when:%b %Y, %H:%M:%S} UTC"


def step(job: JobSnapshot) -> str:
    """Which of STEPS the round is at. Witnessing comes twice: before the close and after it."""
    if (job.rounds_done + 1, "close") in job.job_entry.quorum_certificates:
        return "Judge" if job.phase in ("revealing", "judging") else "Record"
    return "Train" if job.phase in ("", "training", "assigning") else "Test"


@dataclass(frozen=True)
class Headline:
    title: str
    detail: str


def headline(job: JobSnapshot, timeline: Timeline | None) -> Headline:
    if timeline and (measured := timeline.measured):
        return _result(timeline, measured.number - 1, measured.reports_used)
    if job.state == "proposed":
        missing, sites = len(job.waiting_for), len(job.job_entry.roles)
        return Headline(
            "This job is waiting for approval",
            f"{sites - missing} of {sites} sites have agreed. It starts once all have.",
        )
    if timeline and timeline.trained:
        why = "No site's report has counted yet" if timeline.job.testing else "Testing is off"
        return Headline(
            f"The shared model has trained for {counted(len(timeline.trained), 'round')}",
            f"{why}, so nobody knows how good it is.",
        )
    if job.state == "cancelled":
        return Headline("This job was cancelled", "It ended before its first round was recorded.")
    return Headline("No round has finished yet", "The first results will appear after round 1.")


def _result(timeline: Timeline, round: int, testers: int) -> Headline:
    quality = timeline.quality(round)
    metric = next(m for m in timeline.job.workload.metrics if m.name in quality)
    result, start = quality[metric.name], timeline.quality(0).get(metric.name)
    value, low, high = (figure(x, metric) for x in (result.value, result.low, result.high))
    model = "shared model" if round else "starting model"
    if metric.name == "accuracy":
        title = f"The {model} is right {value} of the time"
    else:
        title = f"The {model}’s {label(metric)} is {value}"
    detail = (
        f"Measured {f'after round {round} ' if round else ''}by {counted(testers, 'site')} on "
        f"{'its' if testers == 1 else 'their'} own data. "
        f"The true figure on such data is likely between {low} and {high}."
    )
    if round and start:
        detail += f" It began at {figure(start.value, metric)}."
    if not metric.higher_is_better:
        detail += " Lower is better."
    return Headline(title, detail)
