"""A site's part in a summed round: masking its update, unmasking, and adding up a group's."""

from dataclasses import dataclass

from msgspec.structs import replace

from fedjury.node.config.identity import Keyring
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.protocol.codec import digest
from fedjury.protocol.crypto.sealing import exchange_key
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import GroupSum, Unmasking, Update
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.privacy.secure_sum import Party, Shares
from fedjury.protocol.round import results, validate
from fedjury.protocol.round.actions import OpenSum
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.work import Inspection
from fedjury.roles import aggregator


@dataclass(eq=False)
class Masking:
    context: RoundContext
    keyring: Keyring
    compute: Compute
    diagnostics: Diagnostics

    def __post_init__(self) -> None:
        self._opening_secret = self.keyring.identity.exchange

    def _party(self) -> Party:
        """Raises InvalidError."""
        context, name = self.context, self.keyring.name
        group = context.group_of[name]
        keys = secure_sum.exchange_keys(context.registry, group, context.opened_at)
        for secret in (self._opening_secret, self.keyring.identity.exchange):
            if exchange_key(secret) == keys[name]:
                return Party(group, name, secret, keys, context.id)
        raise InvalidError("this site has replaced its keys since the round opened")

    async def mask(self, update: Update) -> Update:
        """What may leave the site in this update's place. Nothing in it names a model of its own.

        If the update would spoil the sum or hide nobody, that is a message which drops out.
        """
        context, base = self.context, update.base
        models, offload = self.compute.models, self.compute.clock.offload
        hidden = replace(update, model=base, model_bytes=0, epochs=(), shares=Shares())
        try:
            if not update.examples:
                raise InvalidError("it was trained on no examples")
            if refusal := (await self.compute.inspect(base, update.model)).refusal:
                raise InvalidError(refusal)
            entropy = digest("masks", self.keyring.identity.sealing, context.id, update)
            shares, masks = await offload(self._party().deal, entropy)
            weight = results.weight_in_sum(context.job, self.keyring.name, update)
            model = await offload(aggregator.mask, models, base, update.model, weight, masks)
        except InvalidError as error:
            self.diagnostics.log.warning(
                "round %d goes without its update: %s", context.round, error
            )
            return hidden
        size = models.path(model).stat().st_size
        return replace(hidden, model=model, model_bytes=size, shares=shares)

    def unmask(self, dealt: secure_sum.Dealt) -> Unmasking:
        try:
            return Unmasking(self._party().unmask(dealt))
        except InvalidError:
            return Unmasking(b"")  # So that nobody waits for it.

    async def open(self, wanted: OpenSum) -> GroupSum:
        """The masked updates are here."""
        context, base = self.context, self.context.start.base
        updates = {signed.author: signed.message for signed in wanted.updates}
        members = list(validate.contributors(context, updates))
        weight = sum(results.weight_in_sum(context.job, m, updates[m]) for m in members)
        masks = secure_sum.cancelling(context.group_of[members[0]], members, wanted.seeds)
        masked, models = [updates[member].model for member in members], self.compute.models
        try:
            model = await self.compute.clock.offload(
                aggregator.open_sum, models, base, masked, weight, masks
            )
        except InvalidError:
            refusal = Inspection.refused("one of its masked updates is malformed")
            return GroupSum(wanted.group, wanted.seeds, base, 0, refusal)
        size = models.path(model).stat().st_size
        return GroupSum(
            wanted.group, wanted.seeds, model, size, await self.compute.inspect(base, model)
        )
