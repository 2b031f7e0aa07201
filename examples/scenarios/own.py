"""A judging rule and two attacks, as a researcher would add them."""

from statistics import median

from msgspec.structs import replace

from fedjury.protocol.codec import Value
from fedjury.protocol.judging.published import NoJudge
from fedjury.protocol.rules import register
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.reports import Attack


@register("judge", "near-median")
class NearMedian(Value, frozen=True):
    """Pool the testers whose accuracy on the first task is near the median."""

    width: float = 0.3

    def judge(self, standing, evidence):
        own = {name: r[0].sums[0] / max(r[0].examples, 1) for name, r in evidence.reports.items()}
        middle = median(own.values() or [0])
        far = {name: "far from the median" for name in own if abs(own[name] - middle) > self.width}
        kept = {name: report for name, report in evidence.reports.items() if name not in far}
        standing, verdict = NoJudge().judge(standing, replace(evidence, reports=kept))
        return standing, replace(verdict, excluded_testers=far)


class Pessimist(Attack):
    """A tester that reports a share of its true accuracy."""

    def __init__(self, share: float = 0.5):
        self.share = share

    def means(self, context, rng):
        means = context.truth()  # A row for each task, a column for each metric.
        means[:, 0] *= self.share
        return means


class OneLabel(Adversary):
    """A trainer that calls everything the first class."""

    def training_labels(self, context, labels, classes):
        return 0 * labels
