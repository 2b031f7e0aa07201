"""The files for a Besu QBFT network with free gas, after Besu's documentation and source."""

import ipaddress
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

import coincurve
import tomli_w

from fedjury.contracts.ethereum import pack
from fedjury.contracts.wire import BFT_MIX_HASH, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError

P2P_PORT = 30303
RPC_PORT = 8545
MAX_VALIDATORS = 100
BLOCK_GAS = 100_000_000
_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9][a-z0-9.-]*))(?::(?P<port>[0-9]{1,5}))?"
)


def extra_data(validators: Sequence[bytes]) -> bytes:
    """Vanity, the validators, no vote, round zero, no seals."""
    return pack(bytes(32), validators, [], 0, [])


def _parse_address(text: str) -> tuple[str, int]:
    found = _ADDRESS.fullmatch(text.strip().lower())
    port = int(found["port"] or P2P_PORT) if found else 0
    if not found or not 0 < port < 65536:
        raise FedjuryError(f"'{text}' is not a validator's address; give HOST, HOST:PORT or [IPv6]")
    return found["v6"] or found["host"], port


def _is_name(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def _enode(key: coincurve.PrivateKey, host: str, port: int) -> str:
    identity = key.public_key.format(compressed=False)[1:].hex()
    return f"enode://{identity}@{f'[{host}]' if ':' in host else host}:{port}"


def _genesis(validators: Sequence[bytes], block_seconds: int) -> dict[str, object]:
    return {
        "config": {
            "chainId": 2**30 + secrets.randbelow(2**30),
            "londonBlock": 0,
            "zeroBaseFee": True,
            "qbft": {
                "epochlength": 30_000,
                "blockperiodseconds": block_seconds,
                "requesttimeoutseconds": 2 * block_seconds,
            },
        },
        "nonce": "0x0",
        "timestamp": "0x0",
        "extraData": to_hex(extra_data(sorted(validators))),
        "gasLimit": hex(BLOCK_GAS),
        # `zeroBaseFee` covers only the later blocks. Block 0 would have Ethereum's first fee.
        "baseFeePerGas": "0x0",
        "difficulty": "0x1",
        "mixHash": BFT_MIX_HASH,
        "coinbase": to_hex(bytes(20)),
        "alloc": {},
    }


def _config(host: str, port: int, rpc_port: int, uses_names: bool) -> dict[str, object]:
    return {
        "data-path": "data",
        "genesis-file": "genesis.json",
        "node-private-key-file": "key",
        "sync-mode": "FULL",
        "min-gas-price": 0,
        # Members have no coins, and 26.4.0 to 26.7.0 would never put their calls in a block.
        "tx-pool-enable-balance-check": False,
        # Besu takes no name here. It is only for discovery: peers dial the static nodes.
        **({} if _is_name(host) else {"p2p-host": host}),
        "p2p-port": port,
        "nat-method": "NONE",
        "discovery-enabled": False,
        "static-nodes-file": "static-nodes.json",
        # Gas is free, so only listed nodes may connect, and only this machine may send.
        "permissions-nodes-config-file-enabled": True,
        "permissions-nodes-config-file": "permissions.toml",
        "rpc-http-enabled": True,
        "rpc-http-host": "127.0.0.1",
        "rpc-http-port": rpc_port,
        "rpc-http-api": ["ETH", "NET", "WEB3", "QBFT"],
        **({"Xdns-enabled": True, "Xdns-update-enabled": True} if uses_names else {}),
    }


def write_network(out: Path, validators: Sequence[str], block_seconds: int = 2) -> list[Path]:
    """Write one folder for each validator, given as `host[:port]`. Raises FedjuryError."""
    addresses = [_parse_address(text) for text in validators]
    if not 1 <= len(addresses) <= MAX_VALIDATORS or len(set(addresses)) < len(addresses):
        raise FedjuryError(f"give 1 to {MAX_VALIDATORS} validators, each at an address of its own")
    if block_seconds < 1:
        raise FedjuryError("a block takes at least a second; give 1 or more")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FedjuryError(
            f"{out} is in use; choose an empty folder, so that no key is overwritten"
        )
    keys = [coincurve.PrivateKey() for _ in addresses]
    genesis = _genesis([Signer(key.secret).address for key in keys], block_seconds)
    enodes = [_enode(key, *address) for key, address in zip(keys, addresses, strict=True)]
    hosts = [host for host, _ in addresses]
    folders = []
    for index, (key, (host, port)) in enumerate(zip(keys, addresses, strict=True)):
        rpc_port = RPC_PORT + hosts[:index].count(host)
        files = {
            "key": to_hex(key.secret),
            "genesis.json": json.dumps(genesis, indent=2),
            "static-nodes.json": json.dumps(enodes[:index] + enodes[index + 1 :], indent=2),
            "permissions.toml": tomli_w.dumps({"nodes-allowlist": enodes}),
            "config.toml": tomli_w.dumps(_config(host, port, rpc_port, any(map(_is_name, hosts)))),
        }
        folder = out / f"validator-{index + 1}"
        folder.mkdir(mode=0o700, parents=True)
        (folder / "key").touch(mode=0o600)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        folders.append(folder)
    return folders
