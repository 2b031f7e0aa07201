"""The gate: a finished job's model goes into use only if it serves this site's patients."""

import logging
from collections.abc import Awaitable
from dataclasses import dataclass

from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.deployment.fruitless import failure
from fedjury.node.deployment.pooled import Pooled, first_metric, pooled_headline
from fedjury.node.executors.compute import Compute
from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.protocol.work import Assess, Assessed, Headline

CONSTANT = "always giving the same answer, at"


class DeclinedError(FedjuryError):
    """Why a model does not go into use by itself."""


async def deploy(
    member: str,
    job: Job,
    last: Outcome,
    store: Store,
    compute: Compute,
    pooling: Awaitable[None],
    log: logging.LoggerAdapter[logging.Logger],
) -> None:
    """`pooling` ends once the job's final figures are in, if it has any. Raises FedjuryError."""
    deployments, model = Deployments(store), last.record.model
    if deployments.of(job.id):
        return
    gate = _Gate(job, last, store, compute, pooling)
    own = await gate.assess(job, model) if member in cohort(job) and job.workload.metrics else None
    default = deployments.current()
    try:
        passed, reason = True, await gate.admit(own, deployments.current(job.name))
        log.info("model %s of %s is deployed: %s", model.hex()[:12], job.name, reason)
    except DeclinedError as error:
        passed, reason = False, str(error)
        log.warning("the new model of %s is not deployed: %s", job.name, reason)
    # The commands use the latest of any name, so a new name must not get round the gate.
    kept = []
    rival = store.job(default.job) if passed and default and default.name != job.name else None
    if default and rival and _question(rival) == _question(job):
        try:
            await gate.admit(own, default)
        except DeclinedError as error:
            kept = [default]
            reason += f"; but without --job, {default.name} stays in use: {error}"
    decision = Deployment(
        job.id,
        job.name,
        model,
        "deployed" if passed else "declined",
        reason,
        own.measurements[0] if own else None,
        (own.version,) if own else (),
    )

    def save() -> None:
        for deployment in (decision, *kept):
            deployments.save(deployment)

    await compute.clock.offload(save)


@dataclass
class _Gate:
    """A model must beat the best constant answer, and be no worse than the model in use.

    The site's held-out patients decide. What they leave open goes to all its patients and the pool.
    """

    job: Job
    last: Outcome
    store: Store
    compute: Compute
    pooling: Awaitable[None]

    async def assess(self, job: Job, model: bytes, trained_on: bool = False) -> Assessed:
        balance = bool(self.job.workload.settings.get("balance"))
        rival = self.job.id if job.workload == self.job.workload else None
        request = Assess(
            job.id,
            job.workload,
            (model,),
            trained_on=trained_on,
            headlines=True,
            balance=balance,
            rival=rival,
        )
        return await self.compute.ask(request, Assessed)

    async def admit(self, own: Assessed | None, in_use: Deployment | None) -> str:
        """The grounds on which the model goes into use. Raises DeclinedError."""
        job = self.job
        if failed := failure(self.store, job, self.last, finished=True):
            raise DeclinedError(failed)
        if not job.workload.metrics:
            raise DeclinedError("its workload has no metric to test it by")
        earlier = self.store.job(in_use.job) if in_use else None
        if earlier and _question(earlier) != _question(job):
            raise DeclinedError("it predicts or measures something else than the model in use")
        if in_use and in_use.tuning.changes_answers:
            raise DeclinedError(
                "the model in use has this site's own weights, adaptation or threshold"
            )
        if own is None:
            return f"this site has no patients for it, and {await self._by_pool(earlier, None)}"
        held_out = next((found for found in own.headlines if found.can_tell), None)
        if held_out:
            if earlier and in_use:
                await self._matches(held_out, earlier, in_use.model)
            grounds = _beats_constant(held_out, trained_on=False)
            if held_out.is_clear:
                return grounds
        [every] = (await self.assess(job, self.last.record.model, trained_on=True)).headlines
        grounds = _beats_constant(every, trained_on=True)
        if held_out and every.is_clear and not self.last.verdict.quality:
            return grounds
        by_pool = not held_out and job.privacy != "private"
        if earlier and in_use and not (held_out or by_pool):
            await self._matches(every, earlier, in_use.model, trained_on=True)
        pooled = await self._by_pool(earlier if by_pool else None, every)
        return f"this site has too few held-out patients to be sure; {grounds}; and {pooled}"

    async def _matches(
        self, new: Headline, earlier: Job, model: bytes, trained_on: bool = False
    ) -> None:
        try:
            found = (await self.assess(earlier, model, trained_on)).headlines
        except FedjuryError as error:
            raise DeclinedError(f"the model in use cannot be compared: {error}") from None
        if [old.name for old in found] != [new.name]:
            raise DeclinedError(f"the model in use has no held-out patients for its {new.name}")
        _weigh(_where(new, trained_on), new, "the earlier model's", found[0].value, ties=True)

    async def _by_pool(self, earlier: Job | None, every: Headline | None) -> str:
        """`every` is the figure on all the site's patients, if it has any."""
        await self.pooling
        job, where = self.job, "by the pooled figures"
        new, first = pooled_headline(self.store, job), first_metric(job, self.last.verdict)
        opening = self.store.outcome(job.id, 1)
        start = first_metric(job, opening.verdict) if opening else None
        if not (new and first and start):
            raise DeclinedError("neither this site nor the testers had enough held-out patients")
        if earlier:
            # A job that starts from the model in use has measured that one on today's patients.
            old = start if earlier.id == job.parent else pooled_headline(self.store, earlier)
            if old and old.name not in (new.name, first.name):
                ended = self.store.last_outcome(earlier.id)
                old = first_metric(earlier, ended.verdict) if ended else None
            if old is None:
                raise DeclinedError("the model in use has no pooled figure to be compared by")
            alike = new if new.name == old.name else first
            _weigh(where, alike, "the earlier model's", old.value, ties=True)
        rival, bar = (
            ("the starting model's", start.value)
            if new.constant is None
            else (CONSTANT, new.constant)
        )
        leads = bool(every and every.is_clear)
        # A model can learn its training patients by heart, unless privacy noise keeps it from that.
        if leads and job.privacy == "private" and not new.falls_short_of(bar):
            return f"the pooled {new} does not speak against it"
        grounds = _weigh(where, new, rival, bar, ties=False)
        # To beat the starting model is not yet to beat a constant answer.
        if not (new.exceeds(bar) and (leads or new.constant is not None)):
            raise DeclinedError(
                "it may be no better than always giving the same answer: neither this site's "
                f"patients nor the pooled {new} rule that out"
            )
        return grounds


def _where(new: Headline, trained_on: bool) -> str:
    which = "patients, trained on or not," if trained_on else "held-out patients"
    return f"on this site's {new.patients:,} {which}"


def _beats_constant(new: Headline, trained_on: bool) -> str:
    """Where all patients are of one class, no model can do better than get them right."""
    flawless = new.higher_is_better and new.constant == 1 and not new.can_tell
    return _weigh(_where(new, trained_on), new, CONSTANT, new.constant, ties=flawless)


def _weigh(where: str, new: Headline | Pooled, rival: str, old: float, ties: bool) -> str:
    grounds = f"{where} its {new.name} is {new.value:.3f}, against {rival} {old:.3f}"
    gain = round(new.value - old if new.higher_is_better else old - new.value, 9)
    if gain < 0 or (gain == 0 and not ties):
        raise DeclinedError(grounds)
    return grounds


def _question(job: Job) -> object:
    spec = job.workload
    outcomes = [spec.settings.get(name) for name in ("label", "time", "event", "regions")]
    first = [metric.name for metric in spec.metrics[:1]]
    labels = spec.settings.get("labels") if spec.name == "multilabel" else None
    return sorted(spec.classes), sorted(labels) if labels else outcomes, first
