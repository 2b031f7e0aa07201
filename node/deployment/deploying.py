"""The gate: a finished job's model goes into use only if it serves this site's patients."""

import logging
from dataclasses import dataclass

from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.executors.compute import Compute
from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job, Metric
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.protocol.work import Assess, Assessed, DataChecked, Measurement
from fedjury.roles.deployment.headline import balanced_classes, can_tell

FRUITLESS_ROUNDS = 5
"""A job that has taken no update in so many is given up."""


class DeclinedError(FedjuryError):
    """Why a model does not go into use by itself."""


def failure(store: Store, job: Job, last: Outcome, finished: bool) -> str:
    """Why a job has trained nothing, once it has finished or is to be given up; else empty."""
    if last.record.model != job.model or not (finished or last.round >= FRUITLESS_ROUNDS):
        return ""
    first = store.outcome(job.id, 1) or last
    reasons = first.verdict.unused_updates | first.verdict.held_out_trainers
    causes = "; ".join(f"{site}: {why}" for site, why in list(reasons.items())[:3])
    return f"the job took no update ({causes or 'none arrived that changed the model'})"


def is_fruitless(store: Store, job: Job, last: Outcome) -> bool:
    """Whether to give a running job up. One of no epochs is a dry run, and meant to take none."""
    trains = job.workload.settings.get("epochs") != 0
    return trains and last.round < job.rounds and bool(failure(store, job, last, finished=False))


def check_learnable(job: Job, member: str, data: DataChecked, min_patients: int) -> None:
    """Raise FedjuryError if this site can already tell that the job will train nothing."""
    trainers, settings = job.members("trainer"), job.workload.settings
    if member not in trainers or job.workload.statistics or not job.rounds:
        return
    if not data.patients and settings["test_fraction"] + settings["final_fraction"] >= 1:
        raise FedjuryError("the job leaves no patient to train on; lower its `test_fraction`")
    least = 1 if job.privacy == "private" else min_patients
    if len(trainers) == 1 and data.patients < least:
        raise FedjuryError(
            f"this site is the job's only trainer, and has {data.patients} patients to train on "
            f"where its policy needs {least}; add sites or data"
        )


async def deploy(
    member: str,
    job: Job,
    last: Outcome,
    store: Store,
    compute: Compute,
    log: logging.LoggerAdapter[logging.Logger],
) -> None:
    """Raises FedjuryError."""
    deployments, model = Deployments(store), last.record.model
    if deployments.of(job.id):
        return
    own = None
    if member in cohort(job) and job.workload.metrics:
        own = await compute.ask(Assess(job.id, job.workload, (model,)), Assessed)
    try:
        gate = _Gate(job, last, deployments.current(job.name), store, compute)
        passed, reason = True, await gate.admit(own)
        log.info("model %s of %s is deployed: %s", model.hex()[:12], job.name, reason)
    except DeclinedError as error:
        passed, reason = False, str(error)
        log.warning("the new model of %s is not deployed: %s", job.name, reason)
    await compute.clock.offload(
        deployments.save,
        Deployment(
            job.id,
            job.name,
            model,
            "deployed" if passed else "declined",
            reason,
            own.measurements[0] if own else None,
            (own.version,) if own else (),
        ),
    )


@dataclass
class _Gate:
    job: Job
    last: Outcome
    in_use: Deployment | None
    store: Store
    compute: Compute

    async def admit(self, own: Assessed | None) -> str:
        """The grounds on which the model goes into use. Raises DeclinedError."""
        job = self.job
        if failed := failure(self.store, job, self.last, finished=True):
            raise DeclinedError(failed)
        if not job.workload.metrics:
            raise DeclinedError("its workload has no metric to test it by")
        earlier = self._earlier_job()
        if own is None:
            return f"this site has no patients for it, and {self._by_pool(earlier)}"
        balanced, held_out = balanced_classes(job.workload, own.class_counts), own.measurements[0]
        if not can_tell(round(held_out.independent), held_out.classes):
            every = await self._measure(job, self.last.record.model, trained_on=True)
            await self._beats_a_guess(every, balanced, trained_on=True)
            return f"this site has too few held-out patients, but {self._by_pool(earlier)}"
        if earlier and self.in_use:
            try:
                old = await self._measure(earlier, self.in_use.model)
            except FedjuryError as error:
                raise DeclinedError(f"the model in use cannot be compared: {error}") from None
            if not old.examples:
                raise DeclinedError("the model in use has no held-out patients to be compared on")
            self._compare(held_out, old, balanced, "the earlier model's", "held-out ")
        return await self._beats_a_guess(held_out, balanced, trained_on=False)

    @property
    def _metric(self) -> Metric:
        return self.job.workload.metrics[0]

    def _earlier_job(self) -> Job | None:
        """That of the model in use, if the new one could stand in for it."""
        earlier = self.store.job(self.in_use.job) if self.in_use else None
        if earlier and _question(earlier) != _question(self.job):
            raise DeclinedError("it predicts or measures something else than the model in use")
        if self.in_use and self.in_use.tuning.changes_answers:
            raise DeclinedError(
                "the model in use has this site's adaptation or threshold, which would be lost"
            )
        return earlier

    async def _measure(self, job: Job, model: bytes, trained_on: bool = False) -> Measurement:
        request = Assess(job.id, job.workload, (model,), trained_on=trained_on)
        return (await self.compute.ask(request, Assessed)).measurements[0]

    async def _beats_a_guess(self, new: Measurement, balanced: list[int], trained_on: bool) -> str:
        """A workload without classes has no common answer, so its starting model stands in."""
        which = "" if trained_on else "held-out "
        if not new.classes:
            start = await self._measure(self.job, self.job.model, trained_on)
            return self._compare(new, start, [], "the starting model's", which)
        common = max(new.classes)
        right = [0] * len(new.classes)
        right[new.classes.index(common)] = common
        guess = Measurement(new.examples, (common,), (), 0, new.classes, tuple(right))
        rival = "always giving the common answer, at"
        return self._compare(new, guess, balanced, rival, which, ties=common == new.examples)

    def _compare(
        self,
        new: Measurement,
        old: Measurement,
        balanced: list[int],
        rival: str,
        which: str,
        ties: bool = True,
    ) -> str:
        def headline(m: Measurement) -> float:
            recalls = [m.right[k] / m.classes[k] for k in balanced if m.classes[k]]
            if recalls:
                return sum(recalls) / len(recalls)
            return m.sums[0] / m.examples / self._metric.scale

        name = "balanced accuracy" if balanced else self._metric.name
        where = f"on this site's {new.examples:,} {which}examples its {name}"
        return self._weigh(where, headline(new), rival, headline(old), ties)

    def _by_pool(self, earlier: Job | None) -> str:
        # A job that starts from the model in use has measured that one on today's patients.
        apart = earlier and earlier.id != self.job.parent and self.store.last_outcome(earlier.id)
        before, name = apart or self.store.outcome(self.job.id, 1), self._metric.name
        new, old = self.last.verdict.quality.get(name), before and before.verdict.quality.get(name)
        if not (new and old):
            raise DeclinedError("neither this site nor the testers had enough held-out patients")
        rival = "the earlier model's" if earlier else "the starting model's"
        return self._weigh(f"by the pooled figures its {name}", new.value, rival, old.value, True)

    def _weigh(self, what: str, new: float, rival: str, old: float, ties: bool) -> str:
        grounds = f"{what} is {new:.3f}, against {rival} {old:.3f}"
        gain = new - old if self._metric.higher_is_better else old - new
        if gain < 0 or (gain == 0 and not ties):
            raise DeclinedError(grounds)
        return grounds


def _question(job: Job) -> object:
    spec = job.workload
    return spec.classes, spec.settings.get("label"), [metric.name for metric in spec.metrics[:1]]
