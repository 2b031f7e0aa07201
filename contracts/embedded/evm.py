"""py-evm's London interpreter, on the only state that the registry has: code and storage slots.

There are no balances, and no other contracts. A failed call's writes are simply dropped, so
py-evm's layers of journals, which cost more than the interpreter, are left out.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from fedjury.contracts.blocks import BLOCK_GAS
from fedjury.contracts.ethereum import Log
from fedjury.contracts.recursion import recursion_limit_kept
from fedjury.protocol.ledger import Domain

with recursion_limit_kept():
    from eth.vm.execution_context import ExecutionContext
    from eth.vm.forks.london.computation import LondonComputation
    from eth.vm.forks.london.state import LondonState
    from eth.vm.message import Message
    from eth.vm.stack import Stack
    from eth.vm.transaction_context import BaseTransactionContext
    from eth_typing import Address, BlockNumber, Hash32


class Outcome(NamedTuple):
    succeeded: bool
    output: bytes
    """What a view returns, why a call failed, or a deployment's code."""
    logs: tuple[Log, ...] = ()
    writes: tuple[tuple[int, int], ...] = ()
    gas_used: int = 0


def _ignore(*_: Any, **__: Any) -> Any:
    """For the bookkeeping around a deployment or a call to a precompile."""


class _State(LondonState):
    def __init__(self, context: ExecutionContext, read: Callable[[int], int]) -> None:
        self.execution_context = context
        self._read = read
        self.before: dict[int, int] = {}
        self.after: dict[int, int] = {}
        self.warm: set[bytes | int] = set(LondonComputation.get_precompiles())

    def get_storage(self, address: Address, slot: int, from_journal: bool = True) -> int:
        if from_journal and slot in self.after:
            return self.after[slot]
        if slot not in self.before:
            self.before[slot] = self._read(slot)
        return self.before[slot]

    def set_storage(self, address: Address, slot: int, value: int) -> None:
        self.after[slot] = value

    def is_storage_warm(self, address: Address, slot: int) -> bool:
        return slot in self.warm

    def mark_storage_warm(self, address: Address, slot: int) -> None:
        self.warm.add(slot)

    def is_address_warm(self, address: Address) -> bool:
        return address in self.warm

    def get_code(self, address: Address) -> bytes:
        return b""  # the registry calls only precompiles

    def get_balance(self, address: Address) -> int:
        return 0

    snapshot = commit = revert = touch_account = account_exists = _ignore
    increment_nonce = set_code = _ignore


class _Stack(Stack):
    def pop_ints(self, num_items: int) -> tuple[int, ...]:
        items = self.pop_any(num_items)
        return tuple([item if isinstance(item, int) else int.from_bytes(item) for item in items])


@lru_cache(maxsize=4)
def _instruction_starts(code: bytes) -> set[int]:
    """Those that py-evm has found so far. It would search again in each call, at every jump."""
    return set()


class _Computation(LondonComputation):
    """py-evm's own instructions and gas, without the work that it repeats around them."""

    def __init__(self, state: Any, message: Any, transaction_context: Any) -> None:
        super().__init__(state, message, transaction_context)
        self._stack = _Stack()
        self.code.valid_positions = _instruction_starts(message.code)  # type: ignore[attr-defined]
        self.consume_gas = self._gas_meter.consume_gas  # type: ignore[method-assign]

    def extend_memory(self, start_position: int, size: int) -> None:
        if start_position + size > len(self._memory):
            super().extend_memory(start_position, size)


def execute(
    domain: Domain,
    code: bytes,
    read: Callable[[int], int],
    *,
    sender: bytes,
    data: bytes,
    gas: int,
    number: int,
    time: int,
) -> Outcome:
    """Run one transaction. Where there is no `code` yet, `data` deploys it."""
    intrinsic = (21_000 if code else 53_000) + 16 * len(data) - 12 * data.count(0)
    if gas < intrinsic:
        return Outcome(False, b"")
    context = ExecutionContext(
        coinbase=Address(bytes(20)),
        timestamp=time,
        block_number=BlockNumber(number),
        difficulty=2,
        mix_hash=Hash32(bytes(32)),
        gas_limit=BLOCK_GAS,
        prev_hashes=(),
        chain_id=domain.chain_id,
        base_fee_per_gas=0,
    )
    state = _State(context, read)
    registry, origin = Address(domain.registry), Address(sender)
    paying = BaseTransactionContext(0, origin)
    if code:
        message = Message(gas - intrinsic, registry, origin, 0, data, code)
        run = _Computation.apply_message(state, message, paying)
    else:
        message = Message(gas - intrinsic, Address(b""), origin, 0, b"", data, 0, registry)
        run = _Computation.apply_create_message(state, message, paying)
    if run.is_error:
        return Outcome(False, run.output)
    spent = gas - run.get_gas_remaining()
    return Outcome(
        succeeded=True,
        output=run.output,
        logs=tuple(Log(topics[0].to_bytes(32), data) for _, topics, data in run.get_log_entries()),
        writes=tuple(item for item in state.after.items() if item[1] != state.before[item[0]]),
        gas_used=spent - min(run.get_gas_refund(), spent // 5),  # EIP-3529
    )
