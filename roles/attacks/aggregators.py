"""Ways for an aggregator to cheat, or a member of a panel."""

import math
from typing import Literal

from msgspec.structs import replace

from fedjury.protocol.messages import (
    Assignment,
    Attestation,
    Message,
    Proposal,
    Record,
    SignedMessage,
)
from fedjury.protocol.work import Inspection
from fedjury.roles.adversary import Adversary, Coalition, HookContext


class Tamperer(Adversary):
    """Passes one trainer's update off as the round's average."""

    def record(self, context: HookContext, record: Record) -> Record:
        return replace(record, model=next((s.model for s in record.sources.values()), bytes(32)))


class Equivocator(Adversary):
    """Tells each peer something else."""

    def message(self, context: HookContext, peer: str, message: Message) -> Message:
        choice = sum(peer.encode()) + context.round
        if isinstance(message, Assignment) and message.updates:
            left_out = message.updates[choice % len(message.updates)]
            return Assignment(tuple(update for update in message.updates if update != left_out))
        if isinstance(message, Proposal) and choice % 2:
            return replace(message, sealed=message.sealed + b"\0")
        return message


class FalseAttester(Adversary):
    """Misreports one step of its panel's work, or all."""

    def __init__(
        self,
        coalition: Coalition | None = None,
        step: Literal["inspection", "average", "merge", "all"] = "all",
    ) -> None:
        super().__init__(coalition)
        self.step = step

    def message(self, context: HookContext, peer: str, message: Message) -> Message:
        if not isinstance(message, Attestation):
            return message
        step = {0: "inspection", 1: "merge"}.get(len(message.slices), "average")
        if self.step not in (step, "all"):
            return message
        inspections = tuple(Inspection.refused("it is malformed") for _ in message.inspections)
        slices = tuple(replace(cut, model=bytes(32)) for cut in message.slices)
        return Attestation(message.work, inspections, slices)


class Censor(Adversary):
    """Acts as if one member had sent nothing, or nothing of some kinds."""

    def __init__(
        self,
        coalition: Coalition | None = None,
        victim: str = "site-0",
        kinds: tuple[type, ...] = (object,),
    ) -> None:
        super().__init__(coalition)
        self.victim = victim
        self.kinds = kinds

    def heeds(self, context: HookContext, signed: SignedMessage[Message]) -> bool:
        return signed.author != self.victim or not isinstance(signed.message, self.kinds)


class Staller(Adversary):
    """Stays online, and never sends messages of some kinds: by default an aggregator's."""

    def __init__(
        self, coalition: Coalition | None = None, kinds: tuple[type, ...] = (Assignment, Proposal)
    ) -> None:
        super().__init__(coalition)
        self.kinds = kinds

    def delay(self, context: HookContext, peer: str, message: Message) -> float:
        return math.inf if isinstance(message, self.kinds) else 0
