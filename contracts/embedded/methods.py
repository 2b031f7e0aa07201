"""What the embedded chain answers over JSON-RPC, and when it holds back from sealing."""

from collections.abc import Callable
from typing import Any

import msgspec

from fedjury.contracts import abi, wire
from fedjury.contracts.blocks import Header, Page
from fedjury.contracts.embedded.chain import Chain
from fedjury.contracts.ethereum import keccak
from fedjury.contracts.history import page_after
from fedjury.contracts.original import origin, renew_mark
from fedjury.contracts.wire import RpcError, from_hex, to_hex
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Change, Dismiss, Revoke, Submit, Vote

# What one member may add to everyone's disk: at once, and then each second.
BURST_BYTES = 256 * 2**20
BYTES_PER_SECOND = 32 * 2**10
BLOCK_OVERHEAD = 4096
# The same for its calls that belong to no round. Every node holds those in memory.
BURST_CALLS = 2048
CALLS_PER_SECOND = 1 / 60


class _Query(msgspec.Struct):
    to: str
    data: str = ""
    sender: str = msgspec.field(name="from", default=to_hex(bytes(20)))


class _Filter(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    address: str | None = None
    from_block: str = "latest"
    to_block: str = "latest"


class Methods:
    """Runs on the chain's thread. Each method takes and returns JSON's values."""

    def __init__(self, chain: Chain, clock: Callable[[], float], paused: Callable[[], str]) -> None:
        self.chain = chain
        self._clock = clock
        self._paused = paused
        self._origin = origin(chain.database)
        self._heard: set[str] = set()
        self._spent: dict[object, tuple[float, float]] = {}
        self.may_be_behind = chain.head.number > 0
        """Whether some member may hold blocks that this copy, perhaps a backup, lacks."""
        if not self.may_be_behind:
            renew_mark(chain.database)
        self._highest_seen = int.from_bytes(chain.database.get("reached") or b"")
        self.table: dict[str, tuple[Callable[..., object], Any]] = {
            "eth_chainId": (lambda: hex(chain.domain.chain_id), tuple[()]),
            "eth_blockNumber": (lambda: hex(chain.head.number), tuple[()]),
            "eth_gasPrice": (lambda: "0x0", tuple[()]),
            "eth_getTransactionCount": (self._nonce, tuple[str, str]),
            "eth_getBlockByNumber": (self._block, tuple[str, bool]),
            "eth_getLogs": (self._logs, tuple[_Filter]),
            "eth_call": (self._call, tuple[_Query, str]),
            "eth_sendRawTransaction": (self._send, tuple[str]),
            "fedjury_blocks": (self.blocks, tuple[str, str, bool]),
            "fedjury_restore": (lambda page: self.restore(from_hex(page)), tuple[str]),
        }

    def _number(self, tag: str) -> int:
        if tag in ("latest", "pending", "safe", "finalized"):
            return self.chain.head.number
        return 0 if tag == "earliest" else max(0, min(int(tag, 16), 2**53))

    def _require_latest(self, tag: str) -> None:
        if self._number(tag) != self.chain.head.number:
            raise RpcError(wire.REJECTED, "this chain keeps only its latest state")

    def _nonce(self, address: str, tag: str) -> str:
        self._require_latest(tag)
        return hex(self.chain.nonce(from_hex(address)))

    def _call(self, query: _Query, tag: str) -> str:
        self._require_latest(tag)
        sender, data = from_hex(query.sender), from_hex(query.data)
        if len(sender) != 20 or len(data) > abi.MAX_CALL + 4:
            raise InvalidError("the call is malformed or too long")
        if from_hex(query.to) != self.chain.domain.registry:
            return "0x"
        return to_hex(self.chain.call(sender, data, int(self._clock())))

    def _block(self, tag: str, in_full: bool) -> dict[str, object] | None:
        number = self._number(tag)
        if in_full:
            raise RpcError(wire.REJECTED, "this chain lists a block's transactions only by hash")
        if number > self.chain.head.number:
            return None
        header = self.chain.header(number)
        names = (
            "parentHash sha3Uncles miner stateRoot transactionsRoot receiptsRoot logsBloom "
            "difficulty number gasLimit gasUsed timestamp extraData mixHash nonce baseFeePerGas"
        )
        values = (to_hex(field) if isinstance(field, bytes) else hex(field) for field in header)
        hashes = [to_hex(keccak(block.transaction)) for block in self.chain.blocks(number, number)]
        fields: dict[str, object] = dict(zip(names.split(), values, strict=True))
        return fields | {"hash": to_hex(header.hash), "transactions": hashes, "uncles": []}

    def _logs(self, wanted: _Filter) -> list[dict[str, object]]:
        registry = self.chain.domain.registry
        if wanted.address is not None and from_hex(wanted.address) != registry:
            return []
        logs: list[dict[str, object]] = []
        size = 0
        first = max(1, self._number(wanted.from_block))
        for number, block in enumerate(
            self.chain.blocks(first, self._number(wanted.to_block)), first
        ):
            size += sum(len(data) + 256 for _, data in block.logs)
            if size > wire.PAGE_BYTES:
                raise RpcError(wire.REJECTED, "too many logs; ask for fewer blocks")
            place = {
                "address": to_hex(registry),
                "blockNumber": hex(number),
                "blockHash": to_hex(keccak(block.header)),
                "transactionHash": to_hex(keccak(block.transaction)),
                "transactionIndex": "0x0",
                "removed": False,
            }
            for index, (topic, data) in enumerate(block.logs):
                content = {"topics": [to_hex(topic)], "data": to_hex(data), "logIndex": hex(index)}
                logs.append(place | content)
        return logs

    def _send(self, text: str) -> str:
        raw = from_hex(text)
        if len(raw) > abi.MAX_CALL + 1024:
            raise RpcError(wire.REJECTED, "the transaction is too long")
        if self._highest_seen > self.chain.head.number:
            raise RpcError(
                wire.UNAVAILABLE,
                f"its host has {self.chain.head.number} of {self._highest_seen} blocks, and waits "
                "for the members' daemons to restore the rest",
            )
        if self._paused():
            raise RpcError(wire.UNAVAILABLE, "its host has agreed to move to another ledger")
        now = self._clock()
        sender, outcome = self.chain.dry_run(raw, int(now))
        entry = abi.decode_logs(outcome.logs[:1], 0, b"")[0]
        if isinstance(entry.event, Vote | Change | Submit | Revoke | Dismiss):
            self._rate_limit((entry.author, "calls"), 1, BURST_CALLS, CALLS_PER_SECOND, now)
        size = 2 * len(raw) + BLOCK_OVERHEAD
        self._rate_limit((entry.author, "bytes"), size, BURST_BYTES, BYTES_PER_SECOND, now)
        self.chain.append(raw, sender, outcome, int(now))
        return to_hex(keccak(raw))

    def _rate_limit(self, key: object, size: int, burst: int, rate: float, now: float) -> None:
        spent, then = self._spent.get(key, (0.0, now))
        spent = max(0.0, spent - max(0.0, now - then) * rate) + size
        if spent > burst:
            raise RpcError(wire.UNAVAILABLE, "this member is writing faster than the chain allows")
        self._spent[key] = (spent, now)

    def blocks(self, head_header: str, signature: str, wait: bool) -> str | None:
        """The page after the header that the asker holds; None if it would rather wait for more."""
        encoded = from_hex(head_header)
        number = 0
        if encoded:
            header = Header.decode(encoded)
            header.sealer(self.chain.domain)
            number = header.number
        height = self.chain.head.number
        if number > max(height, self._highest_seen):
            self._highest_seen = number
            self.chain.database.put("reached", number.to_bytes(8))
        if self.may_be_behind and height >= self._highest_seen:
            asker = recover(wire.head_digest(self.chain.domain, encoded), from_hex(signature))
            if member := self.chain.view("memberOf", asker):
                self._heard.add(member)
            if len(self._heard) >= self.chain.view("memberCount"):
                self._confirm()
        if wait and number == height and (not height or encoded == self.chain.head.encoded):
            return None
        return to_hex(page_after(self.chain.database, number, height))

    def stop_waiting(self) -> None:
        """Go on without some members, if no witnessed round can be lost by it. Raises RpcError.

        Any one member may have been the only other witness of a job that a backup does not know.
        So a copy waits for all. After a boot the disk may be a snapshot, so the host waits until
        those unheard are too few to have made a majority with it. Otherwise the file has lost
        nothing, and it waits for one other member once a job has started.
        """
        if not self.may_be_behind:
            return
        heard, members = len(self._heard), self.chain.view("memberCount")
        cause, needed = {
            "restarted": ("restarted", 2 * self.chain.view("governed")),
            "rebooted": ("rebooted, perhaps from a snapshot", (members + 1) // 2 + 1),
            "copied": ("been restored, copied or upgraded", members),
        }[self._origin]
        if heard >= min(needed, members):
            self._confirm()
            return
        whom = f"all {members} members" if needed >= members else f"{needed} members"
        whom = "another member" if self._origin == "restarted" else whom
        raise RpcError(
            wire.UNAVAILABLE,
            f"its host has {cause}, and waits for {whom} to show how far the chain reaches "
            f"({heard} did); start their daemons, or go on without them by `fedjury move`"
            + ", or, if it has lost nothing, `fedjury run --chain-is-whole`"
            * (self._origin != "restarted"),
        )

    def _confirm(self) -> None:
        renew_mark(self.chain.database)
        self.may_be_behind, self._origin = False, "restarted"

    def restore(self, page: bytes) -> int:
        """Return the chain's height afterwards."""
        for block in decode(Page, page).blocks:
            height = self.chain.head.number
            self.chain.restore(block)
            # This copy may not be the longest, and may name members who have not been heard.
            if self.chain.head.number > height:
                self.may_be_behind, self._origin = True, "copied"
                self.chain.database.put("original", b"")
                self._heard.clear()  # Some may have been removed since. The others ask again.
        return self.chain.head.number
