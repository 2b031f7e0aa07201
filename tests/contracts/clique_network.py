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

from fedjury.protocol.crypto.keys import Signer

VALIDATORS = [Signer(bytes([n]) * 32) for n in (1, 2)]
IN_TURN = Path(__file__).resolve().with_name("clique_in_turn.mjs")
START_SECONDS = 120
FORKS = "homestead eip150 eip155 eip158 byzantium constantinople petersburg istanbul berlin london"


def write_genesis(folder, funded):
    signers = b"".join(sorted(validator.address for validator in VALIDATORS))
    config = {f"{fork}Block": 0 for fork in FORKS.split()}
    genesis = {
        "config": {"chainId": 4243, "clique": {"period": 1, "epoch": 30_000}, **config},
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


class Validator:
    def __init__(self, client, folder, index, *options):
        self.port, self.rpc_port = 30303 + index, 8545 + index
        secret = folder / f"key-{index}"
        secret.write_text(VALIDATORS[index].secret.hex())
        command = ["node", "--import", IN_TURN.as_uri(), client, "--mine", f"--unlock={secret}"]
        command += [f"--gethGenesis={folder / 'clique.json'}", f"--dataDir={folder / str(index)}"]
        command += [f"--port={self.port}", "--discDns=false", "--discV4=false", *options]
        command += ["--rpc", "--rpcAddr=127.0.0.1", f"--rpcPort={self.rpc_port}"]
        command += ["--saveReceipts", "--logFile=false"]
        subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=sys.stderr)

    async def ask_until(self, method, *params, accept=bool):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        url = f"http://127.0.0.1:{self.rpc_port}"
        async with aiohttp.ClientSession() as session:
            while True:
                with suppress(aiohttp.ClientError):
                    async with session.post(url, json=request) as reply:
                        result = (await reply.json()).get("result")
                    if result and accept(result):
                        return result
                await asyncio.sleep(0.2)

    async def reached(self, height):
        await self.ask_until("eth_blockNumber", accept=lambda number: int(number, 16) >= height)

    async def enode(self):
        info = await self.ask_until("admin_nodeInfo", accept=lambda info: info.get("id"))
        return f"enode://{info['id']}@127.0.0.1:{self.port}"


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


async def main(client, folder, funded, *handles):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = Path(folder)
    write_genesis(folder, funded)
    async with asyncio.timeout(START_SECONDS):
        first = Validator(client, folder, 0)
        second = Validator(client, folder, 1, f"--bootnodes={await first.enode()}")
        await first.reached(2)  # each has taken a block from the other
    async with asyncio.TaskGroup() as tasks:
        for validator, handle in zip((first, second), handles, strict=True):
            listener = socket.socket(fileno=int(handle))
            server = await asyncio.start_server(partial(relay, validator.rpc_port), sock=listener)
            tasks.create_task(server.serve_forever())
        print("ready", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
