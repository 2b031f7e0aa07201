"""The registry on the real EVM with nothing around it, for simulations on a virtual clock."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, domain_of
from fedjury.contracts.embedded.evm import Outcome, execute
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call, Entry, Join, Profile

CACHE_BYTES = 32 * 2**20


class _Cache:
    """Outcomes by the hash of all that led to them: runs that begin alike share that work."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, tuple[Outcome, list[Entry], int]] = OrderedDict()
        self._size = 0

    def get(
        self, history: bytes, compute: Callable[[], tuple[Outcome, list[Entry]]]
    ) -> tuple[Outcome, list[Entry]]:
        if history not in self._known:
            outcome, entries = compute()
            logged = sum(len(log.data) for log in outcome.logs)
            size = 1000 + len(outcome.output) + 2 * logged + 200 * len(outcome.writes)
            self._known[history] = (outcome, entries, size)
            self._size += size
        self._known.move_to_end(history)
        outcome, entries, _ = self._known[history]
        while self._size > CACHE_BYTES:
            self._size -= self._known.popitem(last=False)[1][2]
        return outcome, list(entries)


_cache = _Cache()


class InlineChain:
    """Takes each call at once, in a block of its own. Nothing is signed, sealed or stored."""

    def __init__(
        self, founder: Signer, name: str, profile: Profile, clock: Callable[[], float]
    ) -> None:
        """With the name and profile of `abi.NO_FOUNDER`, it is a successor."""
        self.domain = domain_of(founder.address)
        self.entries: list[Entry] = []
        self.clock = clock
        self._history = b""
        self._code = b""
        self._storage: dict[int, int] = {}
        self._number = 0
        self._time = 0
        self.apply(founder, Join(name, profile))

    def apply(self, signer: Signer, call: Call) -> list[Entry]:
        """Return the entries that the call adds. Raises RefusedError."""
        number = self._number + 1
        time = max(int(self.clock()), self._time)
        history = hashlib.sha256(encode((self._history, signer.address, time, call))).digest()

        def compute() -> tuple[Outcome, list[Entry]]:
            if not self._code and isinstance(call, Join):
                data = abi.encode_founding(call)
            else:
                data = abi.encode_call(call)
            outcome = execute(
                self.domain,
                self._code,
                lambda slot: self._storage.get(slot, 0),
                sender=signer.address,
                data=data,
                gas=CALL_GAS,
                number=number,
                time=time,
            )
            return outcome, abi.decode_logs(outcome.logs, number, history)

        outcome, entries = _cache.get(history, compute)
        if not outcome.succeeded:
            raise abi.refusal(call, abi.revert_reason(outcome.output))
        self._code = self._code or outcome.output
        self._storage.update(outcome.writes)
        self._history, self._number, self._time = history, number, time
        self.entries += entries
        return entries
