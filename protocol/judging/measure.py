"""Measure: the plain pool of the reports, with intervals that come from the patients."""

import math

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.evidence import Estimate, Verdict
from fedjury.protocol.judging.arithmetic import Z_95, Floats, total
from fedjury.protocol.judging.contributions import leave_one_out, shapley
from fedjury.protocol.judging.sheet import Sheet


def measured(verdict: Verdict, sheet: Sheet) -> Verdict:
    """Add the figures. They are the committed model's, or without that task the new average's."""
    sheet = sheet.held_out()
    if not sheet.testers:
        return verdict
    evidence, model = sheet.evidence, sheet.first("base", "global") or 0
    metrics = {metric.name: number for number, metric in enumerate(evidence.metrics)}
    own = {name: _clipped(sheet, n, sheet.values(n)[:, model]) for name, n in metrics.items()}
    verdict = replace(
        verdict,
        site_quality={
            tester: {name: values[row] for name, values in own.items()}
            for row, tester in enumerate(sheet.testers)
        },
    )
    sheet = sheet.without(verdict.excluded_testers)
    if not sheet.testers:
        return verdict
    counted, notices = _counted(sheet)
    verdict = replace(
        verdict,
        quality={name: _estimate(sheet, n, counted, model) for name, n in metrics.items()},
        quality_range={
            name: _range(sheet, n, counted[:, model], model) for name, n in metrics.items()
        },
        capped_testers=notices,
    )
    if evidence.costs:
        return verdict  # A private report gives the metrics of no other model.
    shares = counted / total(counted)
    gains = {name: leave_one_out(sheet, n, shares[:, model]) for name, n in metrics.items()}
    orders = {name: shapley(sheet, n, shares[:, model]) for name, n in metrics.items()}
    tested = counted * sheet.tested
    tested /= np.maximum(total(tested), 1)
    return replace(
        verdict,
        task_quality={
            name: _clipped(sheet, n, total(tested * sheet.values(n))) for name, n in metrics.items()
        },
        contributions=gains[evidence.metrics[0].name],
        leave_one_out={name: values for name, values in gains.items() if values},
        shapley={name: values for name, values in orders.items() if values},
    )


def _clipped(sheet: Sheet, metric: int, values: Floats) -> tuple[float, ...]:
    return tuple((np.clip(values, 0, sheet.top(metric)) + 0.0).tolist())


def _counted(sheet: Sheet) -> tuple[Floats, dict[str, str]]:
    """The examples as claimed, up to any size that the members have approved."""
    approved = {p.member: p.test_size for p in sheet.evidence.roster if p.test_size}
    limits = np.array([[approved.get(name, math.inf)] for name in sheet.testers], np.float64)
    notices = {
        name: f"{approved[name]:,} of its {int(claim):,} examples count, as the job approves"
        for name, claim, limit in zip(sheet.testers, sheet.examples[:, 0], limits, strict=True)
        if claim > limit
    }
    return np.minimum(sheet.examples, limits), notices


def _plausible(sheet: Sheet, metric: int, column: int) -> Floats:
    """The reported means. Noise may take one past its bounds, but not by eight deviations."""
    costs, width, top = sheet.evidence.costs, 1 + len(sheet.evidence.metrics), sheet.top(metric)
    slack = 8 * top * (math.sqrt(width / costs.figure) if costs else 0) / sheet.examples[:, column]
    return np.clip(sheet.values(metric)[:, column], -slack, top + slack)


def _estimate(sheet: Sheet, metric: int, counted: Floats, column: int) -> Estimate:
    """Wilson's interval for sampling, at the size that the patients' spread is worth, and noise."""
    top, costs, tallies = sheet.top(metric), sheet.evidence.costs, sheet.tallies(column)
    values, examples = _plausible(sheet, metric, column) / top, sheet.examples[:, column]
    shares = counted[:, column] / total(counted[:, column])
    mean = min(max(float(total(shares * values)), 0.0), 1.0)
    ceiling = sheet.evidence.metrics[metric].ceiling
    # Without the patients' spread, take the most that values between the bounds can have.
    spreads = [
        t.details.spreads[metric] / (ceiling * ceiling)
        if t.details.spreads
        else mean * (1 - mean) * t.examples
        for t in tallies
    ]
    each = np.square(shares / examples)
    variance = float(total(each * np.array(spreads)))
    size = 1 / float(total(each * examples))
    if variance > 0 and 0 < mean < 1:
        size = mean * (1 - mean) / variance
    pull = Z_95 * Z_95 / size
    half = math.sqrt(pull * (mean * (1 - mean) + pull / 4))
    ends = ((mean + pull / 2 - half) / (1 + pull), (mean + pull / 2 + half) / (1 + pull))
    noise = 0.0
    if costs:
        # Each report's count of patients and its sums on a scale of -1 to 1 are one release.
        width, centred = 1 + len(sheet.evidence.metrics), 2 * mean - 1
        noise = float(total(each)) * width / costs.figure * (1 + centred * centred) / 4
    below, above = (math.sqrt((end - mean) * (end - mean) + Z_95 * Z_95 * noise) for end in ends)
    return Estimate(top * mean, top * max(mean - below, 0.0), top * min(mean + above, 1.0))


def _range(sheet: Sheet, metric: int, counted: Floats, column: int) -> tuple[float, float]:
    """The least and the most that the pool is without as many testers as may be dishonest."""
    ends = []
    for sign in (1, -1):
        values = sign * _plausible(sheet, metric, column)
        least, kept = math.inf, np.ones(len(values))
        # Dinkelbach's method: drop those who raise the mean the most, until it falls no further.
        while (mean := float(total(kept * counted * values) / total(kept * counted))) < least:
            least, raises = mean, counted * (values - mean)
            kept = np.ones(len(values))
            worst = np.argsort(-raises, kind="stable")[: min(sheet.dishonest, len(values) - 1)]
            kept[worst[raises[worst] > 0]] = 0
        ends.append(least)
    low, high = _clipped(sheet, metric, np.array([ends[0], -ends[1]]))
    return low, high
