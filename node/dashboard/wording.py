"""Figures and states in the words that the pages use."""

import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedjury.node.dashboard.classes import Classes
from fedjury.node.dashboard.snapshot import JobSnapshot
from fedjury.node.dashboard.timeline import Round, RoundSpan, Timeline
from fedjury.node.deployment.pooled import VAGUE, Pooled
from fedjury.protocol.evidence import Estimate
from fedjury.protocol.job import Metric
from fedjury.roles.deployment.headline import has_rare_class
from fedjury.roles.deployment.rates import Figure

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
        return "Judge" if job.phase in ("revealing", "judging", "attesting") else "Record"
    before_tests = ("", "reconnecting", "training", "attesting", "assigning")
    return "Train" if job.phase in before_tests else "Test"


@dataclass(frozen=True)
class Headline:
    title: str
    detail: str
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class ByClass:
    """What is known beyond the workload's metrics."""

    counts: Sequence[int]
    classes: Classes | None
    pooled: Pooled | None


def headline(job: JobSnapshot, timeline: Timeline | None, known: ByClass) -> Headline:
    if job.failed:
        return Headline("This job has failed", sentence(job.failed))
    if timeline and (measured := timeline.measured):
        return _result(timeline, measured, known)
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


def _result(timeline: Timeline, measured: Round, known: ByClass) -> Headline:
    round, testers = measured.number - 1, len(measured.measured_by)
    metric = next(m for m in timeline.job.workload.metrics if m.name in measured.base_quality)
    result, start = measured.base_quality[metric.name], timeline.quality(0).get(metric.name)
    value, low, high = (figure(x, metric) for x in (result.value, result.low, result.high))
    model = "shared model" if round else "starting model"
    title, details = f"The {model}’s {label(metric)} is {value}", []
    counts, classes, pooled = known.counts, known.classes, known.pooled
    is_accuracy = metric.name == "accuracy"
    noise = ", with noise for privacy" * (timeline.job.privacy == "private")
    if pooled and pooled.name == "concordance":
        title = f"The {model}’s concordance is {pooled.value:.3f}"
        likely = "The true one is likely between {:.3f} and {:.3f}".format(*pooled.interval)
        details.append(f"{likely}, and guessing scores 0.5. Its {label(metric)} is {value}.")
    elif is_accuracy and (has_rare_class(counts) or timeline.job.workload.name == "multilabel"):
        why = "A class is rare" if counts else "A label may be rare"
        title = f"{why}, so accuracy cannot say how good the {model} is"
        listed = classes.weakest if classes else ()
        if each := [(c.name, rate) for c in listed if (rate := c.rates.sensitivity)]:
            name, found = min(each, key=lambda pair: pair[1].low)
            title = f"The {model} finds {_share(found)} of the “{name}” cases"
            details.append(
                f"It found {percent(found.value)} of {counted(found.examples, 'such case')} "
                f"({percent(found.low)} to {percent(found.high)}{noise})."
            )
        if pooled and pooled.name == "balanced accuracy" and pooled.constant:
            details.append(
                f"Its balanced accuracy is {percent(pooled.value)} "
                f"({' to '.join(map(percent, pooled.interval))}), where guessing scores "
                f"{percent(pooled.constant)}."
            )
        details.append(f"Its plain accuracy is {value}.")
    elif is_accuracy:
        title = f"The {model} is right {_share(result)} of the time"
    details.append(
        f"Measured {f'after round {round} ' if round else ''}by {counted(testers, 'site')} on "
        f"{'its' if testers == 1 else 'their'} own data. "
        f"The true {label(metric)} on such data is likely between {low} and {high}."
    )
    if round and start and not (is_accuracy and has_rare_class(counts)):
        details.append(f"It began at {figure(start.value, metric)}.")
    if not metric.higher_is_better:
        details.append("Lower is better.")
    if is_accuracy and any(counts):
        common = percent(max(counts) / sum(counts))
        details.append(f"Always giving the common answer would get about {common}.")
    elif is_accuracy:
        details.append("Accuracy flatters a model if one class is rare.")
    return Headline(title, " ".join(details), tuple(_caveats(timeline, measured, metric)))


def _share(found: Estimate | Figure) -> str:
    """A figure that could be anywhere must not stand in a headline."""
    if found.high - found.low > VAGUE:
        return f"between {found.low:.0%} and {found.high:.0%}"
    return percent(found.value)


def _caveats(timeline: Timeline, measured: Round, metric: Metric) -> Iterator[str]:
    own = {s: timeline.own_figures.get(s, {}).get(metric.name) for s in measured.measured_by}
    known = {site: value for site, value in own.items() if value is not None}
    if len(known) > 1:
        worst = (min if metric.higher_is_better else max)(known, key=known.__getitem__)
        noise = ", with noise for privacy" * (timeline.job.privacy == "private")
        if found := timeline.own_shares().get(worst):
            span = f"{percent(found.low)} to {percent(found.high)}"
            noise = f" of {found.examples:,} ({span}){noise}"
        yield f"Its {label(metric)} is worst at {worst}: {figure(known[worst], metric)}{noise}."
    if span := if_lied(measured, metric):
        yield f"If as many sites had lied as the job tolerates, the others’ figure would be {span}."


def if_lied(measured: Round, metric: Metric) -> str:
    """Empty if the job tolerates no liar."""
    low, high = measured.base_range.get(metric.name, (0, 0))
    return f"{figure(low, metric)} to {figure(high, metric)}" if low < high else ""
