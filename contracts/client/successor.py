"""Setting up a successor, and checking one that another member has set up on a network."""

import asyncio
from collections.abc import Sequence

import msgspec

from fedjury.contracts import abi
from fedjury.contracts.client.external import ExternalBackend
from fedjury.contracts.client.founding import deploy_registry, transact
from fedjury.contracts.client.ledger import without_waiting
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.embedded.replay import loading_calls
from fedjury.contracts.ethereum import contract_address
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import Quantity, Transport, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain, Entry
from fedjury.protocol.succession import Statement, inheritance


class _Deployment(msgspec.Struct):
    input: str
    nonce: Quantity
    to: str | None = None


async def set_up(
    transport: Transport, signer: Signer, first: Domain, entries: Sequence[Entry], leader: str
) -> list[Entry]:
    """Return what it inherits. An embedded chain's `signer` is its own. Raises FedjuryError."""
    rpc = Rpc(transport)
    with without_waiting():
        successor = await deploy_registry(rpc, signer, abi.NO_FOUNDER)
        inherited = inheritance(entries, leader, successor)
        for call in await asyncio.to_thread(loading_calls, first, inherited):
            await transact(rpc, signer, successor.chain_id, successor.registry, call)
    return inherited


async def check(
    transport: Transport,
    signer: Signer,
    first: Domain,
    statement: Statement,
    inherited: Sequence[Entry],
) -> None:
    """Raise FedjuryError unless it is this release's registry, loaded with exactly that history.

    Other code could log calls that no member made. An embedded chain needs no such check, since
    its blocks hold the senders' signatures.
    """
    rpc, successor = Rpc(transport), statement.successor
    async with Mirror.open(None, first, statement) as mirror:
        backend = ExternalBackend(rpc, mirror, signer, None)
        with without_waiting():
            logged = await backend.loading_entries()
            if not logged:
                raise FedjuryError("the new registry is not yet confirmed")
            deployment: _Deployment | None = await rpc.ask(
                _Deployment | None, "eth_getTransactionByHash", to_hex(logged[0].transaction)
            )
    if (
        deployment is None
        or deployment.to
        or contract_address(logged[0].sender, int(deployment.nonce, 16)) != successor.registry
        or deployment.input.lower() != to_hex(abi.encode_founding(abi.NO_FOUNDER))
    ):
        raise FedjuryError("the new registry is not this release's; all sites need the same one")
    expected = await asyncio.to_thread(loading_calls, first, inherited)
    if [entry.event for entry in logged[1:]] != expected:
        raise FedjuryError("the new registry is not yet loaded with the federation's history")
