"""Inside a fresh network namespace: two Clique validators, reached through inherited sockets."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp

from fedjury.protocol.keys import Signer

# In the order of their turns: block 1 is for the higher address.
VALIDATORS = sorted((Signer(bytes([n]) * 32) for n in (1, 2)), key=lambda s: s.address)[::-1]
FORKS = "homestead eip150 eip155 eip158 byzantium constantinople petersburg istanbul berlin london"


def write_genesis(folder, funded):
    signers = b"".join(sorted(validator.address for validator in VALIDATORS))
    config = {f"{fork}Block": 0 for fork in FORKS.split()}
    genesis = {
        "config": {"chainId": 4243, "clique": {"period": 2, "epoch": 30_000}, **config},
        "nonce": "0x0",
        "timestamp": "0x0",
        "extraData": "0x" + (bytes(32) + signers + bytes(65)).hex(),
        "gasLimit": hex(30_000_000),
        "difficulty": "0x1",
        "mixHash": "0x" + bytes(32).hex(),
        "coinbase": "0x" + bytes(20).hex(),
        "baseFeePerGas": hex(10**9),
        "alloc": {funded: {"balance": hex(10**24)}},
    }
    (folder / "clique.json").write_text(json.dumps(genesis))


def start(client, folder, index, *options):
    secret = folder / f"key-{index}"
    secret.write_text(VALIDATORS[index].secret.hex())
    command = [client, f"--gethGenesis={folder / 'clique.json'}", f"--unlock={secret}"]
    command += [f"--dataDir={folder / str(index)}", f"--port={30303 + index}", "--saveReceipts"]
    command += ["--rpc", "--rpcAddr=127.0.0.1", f"--rpcPort={8545 + index}", "--logFile=false"]
    command += ["--discDns=false", "--discV4=false", *options]
    with (folder / f"validator-{index}.log").open("w") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


async def ask_until(process, index, method, accept):
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": []}
    async with aiohttp.ClientSession() as session:
        while process.poll() is None:
            with suppress(aiohttp.ClientError):
                async with session.post(f"http://127.0.0.1:{8545 + index}", json=request) as reply:
                    result = (await reply.json()).get("result")
                if result and accept(result):
                    return result
            await asyncio.sleep(0.2)
    sys.exit(f"validator {index} has stopped")


async def copy(reader, writer):
    with suppress(ConnectionError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
            await writer.drain()
    writer.close()


async def relay(port, reader, writer):
    with suppress(ConnectionError):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))
    writer.close()


async def keep_running(process, log, restart):
    """On a busy machine the client stops, when its turn comes before it has run the last block."""
    while True:
        if process.poll() is not None or "Uncaught error" in log.read_text():
            process.kill()
            process.wait()
            process = restart()
        await asyncio.sleep(0.5)


async def main(client, folder, funded, *handles):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = Path(folder)
    write_genesis(folder, funded)
    first = start(client, folder, 0, "--mine")
    identity = (await ask_until(first, 0, "admin_nodeInfo", lambda info: info.get("id")))["id"]
    peer = f"--bootnodes=enode://{identity}@127.0.0.1:30303"
    # If each sealed a block 1 before they met, each would wait for the other for ever.
    with start(client, folder, 1, peer) as second:
        await ask_until(second, 1, "eth_blockNumber", lambda number: int(number, 16) == 1)
        second.kill()
    second = start(client, folder, 1, peer, "--mine")
    for index, process in enumerate((first, second)):
        # Neither may seal two blocks in a row, so by now they have found each other.
        await ask_until(process, index, "eth_blockNumber", lambda number: int(number, 16) >= 3)
    identity = (await ask_until(second, 1, "admin_nodeInfo", lambda info: info.get("id")))["id"]
    peers = [f"--bootnodes=enode://{identity}@127.0.0.1:30304", peer]
    servers = [
        await asyncio.start_server(partial(relay, 8545 + index), sock=socket.socket(fileno=int(fd)))
        for index, fd in enumerate(handles)
    ]
    print("ready", flush=True)
    await asyncio.gather(
        *(server.serve_forever() for server in servers),
        *(
            keep_running(
                process,
                folder / f"validator-{index}.log",
                partial(start, client, folder, index, peers[index], "--mine"),
            )
            for index, process in enumerate((first, second))
        ),
    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
