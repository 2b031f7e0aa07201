"""Ways for an aggregator to cheat."""

import math

from msgspec.structs import replace

from fedjury.protocol.messages import Assignment, Message, Proposal, Record, SignedMessage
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
