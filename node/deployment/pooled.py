"""A job's headline figure over all its sites, from what they all know."""

import math
from collections.abc import Sequence

from fedjury.node.store.database import Store
from fedjury.node.store.history import final_figures
from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.figures import PRIVATE_BINS, Figures
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.roles.deployment.headline import balanced_classes, is_classifier
from fedjury.roles.deployment.rates import Figure, auc_figure, rates

VAGUE = 0.25
"""With a wider interval, a share misleads more than it tells."""
PRIVATE_CELLS = 64
"""Of a private job's histogram of events, by time and risk."""


class Pooled(Value, frozen=True, omit_defaults=False):
    name: str
    higher_is_better: bool
    value: float
    interval: tuple[float, float]
    constant: float | None = None
    """The figure of the best constant answer, if what was pooled gives it."""

    def exceeds(self, figure: float) -> bool:
        """Whether it is better by more than chance."""
        return figure < self.interval[0] if self.higher_is_better else figure > self.interval[1]

    def falls_short_of(self, figure: float) -> bool:
        """Likewise, worse."""
        return figure > self.interval[1] if self.higher_is_better else figure < self.interval[0]

    def __str__(self) -> str:
        return "{} {:.3f} ({:.3f} to {:.3f})".format(self.name, self.value, *self.interval)


def noise(job: Job) -> float:
    """Its variance in a cell of the pooled confusion matrix, which takes half the figures' cost."""
    return len(cohort(job)) * 2 / Budget.of(job).figures if job.privacy == "private" else 0


def class_auc(figures: Figures, k: int, variance: float) -> Figure | None:
    """None if it has no cases of one kind, or if noise could as well have given any other."""
    own, every = sum(figures.confusion[k]), sum(map(sum, figures.confusion))
    if (area := figures.auc[k]) is None:
        return None
    # A bin of a histogram has as much noise as a whole row of the matrix.
    found = auc_figure(area, own, every - own, noise=variance * len(figures.classes) * PRIVATE_BINS)
    return None if variance and found.high - found.low > VAGUE else found


def class_counts(verdict: Verdict, figures: Figures | None) -> Sequence[int]:
    """Empty if unknown. A private job's reports count more patients than its matrix does."""
    counted = (own for n, own in verdict.class_counts.items() if n not in verdict.excluded_testers)
    reported = [max(1, sum(each)) for each in zip(*counted, strict=False)]
    return reported or [sum(row) for row in (figures.confusion if figures else ())]


def first_metric(job: Job, verdict: Verdict) -> Pooled | None:
    for metric in job.workload.metrics[:1]:
        if found := verdict.quality.get(metric.name):
            interval = found.low, found.high
            return Pooled(metric.name, metric.higher_is_better, found.value, interval)
    return None


def pooled_headline(store: Store, job: Job) -> Pooled | None:
    """The first metric stands in for a headline figure that was not pooled."""
    last, figures = store.last_outcome(job.id), final_figures(store, job.id)
    if figures and isinstance(figures.concordance, float) and figures.follow_up:
        # As for an AUC of those with the event against all, since any patient can outlive one.
        events, strays = figures.follow_up[0], noise(job) / 2 * PRIVATE_CELLS
        found = auc_figure(figures.concordance, events, sum(figures.follow_up), noise=strays)
        return Pooled("concordance", True, found.value, (found.low, found.high), 0.5)
    first = first_metric(job, last.verdict) if last else None
    if not (last and is_classifier(job.workload)):
        return first
    counts = class_counts(last.verdict, figures)
    classes = balanced_classes(counts, bool(job.workload.settings.get("balance")))
    if figures and classes and (balanced := _balanced(figures, classes, noise(job))):
        return balanced
    if first and any(counts):
        return Pooled(first.name, True, first.value, first.interval, max(counts) / sum(counts))
    return first


def _balanced(figures: Figures, classes: Sequence[int], variance: float) -> Pooled | None:
    """The recalls' intervals are combined as in Zou and Donner's MOVER (2008)."""
    found = (rates(figures.confusion, k, noise=variance).sensitivity for k in classes)
    if (count := len(recalls := [recall for recall in found if recall])) < 2:
        return None
    value = sum(recall.value for recall in recalls) / count
    below = math.hypot(*(recall.value - recall.low for recall in recalls)) / count
    above = math.hypot(*(recall.high - recall.value for recall in recalls)) / count
    return Pooled("balanced accuracy", True, value, (value - below, value + above), 1 / count)
