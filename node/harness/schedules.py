"""Seeded schedules of faults, and the promises that must hold through every one."""

import copy
import hashlib
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from fedjury.node.harness import DIGITS, Site, in_memory
from fedjury.node.harness.faults import Faults
from fedjury.node.harness.memory import MemoryFederation
from fedjury.node.store.history import JobHistory
from fedjury.node.transport.wire import Ask, Deliver, read_frame
from fedjury.protocol.codec import encode
from fedjury.protocol.job import Job, Privacy
from fedjury.protocol.messages import Attestation, Message, Report, Unmasking, Update, read
from fedjury.roles.adversary import Adversary, HookContext, Tensors
from fedjury.roles.attacks.aggregators import Censor, Equivocator, FalseAttester, Staller, Tamperer

TINY = DIGITS | {
    "hidden": [8],
    "epochs": 1,
    "classes": 10,
    "shape": [64],
    "center": [0.25],
    "spread": [0.5],
}
GRACE = 3.0
ROUNDS = 2
RECOVERY_SECONDS = 300
"""Of virtual time, in which the job must end once the faults have stopped."""


class BrokenPromiseError(Exception):
    pass


@dataclass(frozen=True)
class Run:
    cheat: str
    faults: Counter[str]
    """Those that struck before the job had ended."""
    recovery_seconds: float
    updates: int
    """That the committed models were made from."""
    rounds_with_panels: int
    fingerprint: str
    """Of who sent what kind of frame when, and of each round's record. A seed gives only one."""


class FalseShares(Adversary):
    def message(self, context: HookContext, peer: str, message: Message) -> Message:
        return Unmasking(message.shares[::-1]) if isinstance(message, Unmasking) else message


Trained = dict[tuple[str, int], Tensors]
"""By site and round."""


def recording(site: Site, trained: Trained) -> Site:
    """The same site, but it notes each update as it is before any masking."""

    class Recording(type(site.adversary)):  # type: ignore[misc]
        def update(self, context: HookContext, base: Tensors, tensors: Tensors) -> Tensors:
            published: Tensors = super().update(context, base, tensors)
            trained[context.member, context.round] = copy.deepcopy(published)
            return published

    adversary = copy.copy(site.adversary)
    adversary.__class__ = Recording
    return replace(site, adversary=adversary)


class Releases:
    """Watches the network for updates and reports."""

    def __init__(self, federation: MemoryFederation) -> None:
        self._domain = federation.domain
        self._sent: dict[tuple[str, int, str], set[bytes]] = {}
        self._clock = federation.clock
        self._late: set[str] = set()
        self.has_withdrawn: Callable[[str], bool] = lambda site: False
        self.traffic = hashlib.sha256()
        federation.network.tap = self._watch

    def _watch(self, source: str, target: str, data: bytes) -> None:
        frame = read_frame(data)
        kind = type(frame.request if isinstance(frame, Ask) else frame).__name__
        self.traffic.update(f"{self._clock.now()} {source} {target} {kind}".encode())
        if isinstance(frame, Ask) and isinstance(frame.request, Deliver):
            signed = read(self._domain, frame.request.envelope)
            if isinstance(signed.message, Update | Report) and self.has_withdrawn(source):
                self._late.add(source)
            # Of two masked updates, only the one that the cut-off names is ever unmasked.
            exposed = isinstance(signed.message, Update) and not signed.message.shares
            if exposed or isinstance(signed.message, Report):
                charge = (signed.author, signed.envelope.round, type(signed.message).__name__)
                self._sent.setdefault(charge, set()).add(signed.id)

    def check(self) -> None:
        if self._late:
            raise BrokenPromiseError(
                f"{self._late.pop()} sent an update or report after withdrawing"
            )
        for (site, round, kind), sent in self._sent.items():
            if len(sent) > 1:
                raise BrokenPromiseError(f"{site} released a second {kind} in round {round}")


async def run_schedule(
    sites: Sequence[Site],
    settings: dict[str, Any],
    seed: int,
    privacy: Privacy = "open",
    panels: bool = False,
) -> Run:
    """Run a job through one schedule. Raises BrokenPromiseError, or TimeoutError if it sticks."""
    chance = random.Random(seed)
    cheat, victim, shy = chance.sample(range(len(sites)), 3)
    cheats = [Tamperer(), Equivocator(), Censor(victim=f"site-{victim}"), Staller()]
    cheats += [FalseAttester(), Staller(kinds=(Attestation,))] * panels
    adversary = chance.choice(cheats + [FalseShares()] * (privacy == "summed"))
    sites = list(sites)
    sites[cheat] = replace(sites[cheat], adversary=adversary)
    sites[shy] = replace(sites[shy], listens=panels or shy == 0 or chance.random() < 0.7)
    trained: Trained = {}
    async with in_memory([recording(site, trained) for site in sites], seed=seed) as federation:
        federation.work_seconds = lambda site, request: chance.uniform(0, 2)
        releases = Releases(federation)
        job = await federation.submit(
            rounds=ROUNDS,
            settings=settings,
            grace=GRACE,
            figures=False,
            privacy=privacy,
            panels=panels,
        )
        founder = federation.nodes["site-0"].registry
        await federation.until(lambda: founder.jobs[job.id].state == "running")
        leaders = [name for name, site in zip(federation.names, sites, strict=True) if site.listens]
        faults = Faults(federation, job, chance, leaders[1:])
        releases.has_withdrawn = lambda site: site == faults.withdrawn
        await faults.run(RECOVERY_SECONDS)
        healed = federation.clock.now()
        honest = [name for name in federation.names if name != f"site-{cheat}"]
        working = [name for name in honest if name != faults.withdrawn]
        history = await federation.finish(job, working, RECOVERY_SECONDS)
        await federation.until(
            lambda: all(federation.stores[name].job(job.id) for name in honest), RECOVERY_SECONDS
        )
        _check(federation, job, honest, faults.withdrawn)
        releases.check()
        _check_models(federation, working[0], history, trained)
        used = sum(bool(s.weight) for r in history.rounds for s in r.record.sources.values())
        releases.traffic.update(encode([round.record for round in history.rounds]))
        seconds, fingerprint = federation.clock.now() - healed, releases.traffic.hexdigest()[:16]
        shared = sum(any(s.panel for s in r.record.sources.values()) for r in history.rounds)
        return Run(type(adversary).__name__, faults.struck, seconds, used, shared, fingerprint)


def _check(federation: MemoryFederation, job: Job, honest: list[str], withdrawn: str) -> None:
    histories = {name: federation.history(name, job) for name in honest}
    views = {name: [(r.record, r.verdict) for r in x.rounds] for name, x in histories.items()}
    whole = next(view for name, view in views.items() if name != withdrawn)
    for name, view in views.items():
        if len(whole) != ROUNDS or view != (whole[: len(view)] if name == withdrawn else whole):
            raise BrokenPromiseError("honest sites hold different rounds")
    charges = [(f.member, f.reason) for history in histories.values() for f in history.faults]
    for _, verdict in whole:
        charges += [*verdict.held_out_trainers.items(), *verdict.excluded_testers.items()]
    for member, reason in charges:
        if member in honest:
            raise BrokenPromiseError(f"honest {member} is accused: {reason}")


def _check_models(
    federation: MemoryFederation, site: str, history: JobHistory, trained: Trained
) -> None:
    """Average the signed updates again, with none of the product's arithmetic."""
    node = federation.nodes[site]
    stores = [node.compute.models for node in federation.nodes.values()]

    def tensors(model: bytes) -> dict[str, Any]:
        return load_file(next(store.path(model) for store in stores if store.is_sound(model)))

    base = history.job.model
    for round in history.rounds:
        envelopes = node.store.messages(history.job.id, round.round)
        messages = [read(node.registry.domain, envelope) for envelope in envelopes]
        signed = {
            m.author: m.message
            for m in messages
            if isinstance(m.message, Update)
            and m.message.base == base
            and m.signer == node.registry.members[m.author].profile.address
            and m.author in round.record.sources
            and (m.message.shares or m.message.model == round.record.sources[m.author].model)
        }
        used = {name: source for name, source in round.record.sources.items() if source.weight}
        if not used.keys() <= signed.keys():
            raise BrokenPromiseError(f"round {round.round} uses an update that nobody signed")
        parts, weights = ([], []) if used else ([tensors(base)], [1.0])
        for name, source in used.items():
            mates = [
                m for m in used if m == name or (source.group and used[m].group == source.group)
            ]
            parts.append(trained[name, round.round] if source.group else tensors(source.model))
            share = signed[name].examples / sum(signed[mate].examples for mate in mates)
            weights.append(source.weight * share)
        for name, values in tensors(round.record.model).items():
            expected = np.average([part[name] for part in parts], axis=0, weights=weights)
            if not np.allclose(values, expected, rtol=1e-6, atol=1e-7):
                raise BrokenPromiseError(f"round {round.round}'s model is not its updates' mean")
        base = round.record.model
