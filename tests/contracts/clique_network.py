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


class Validator:
    def __init__(self, client, folder, index):
        self.port, self.rpc_port = 30303 + index, 8545 + index
        self.log = folder / f"validator-{index}.log"
        self.process = None
        secret = folder / f"key-{index}"
        secret.write_text(VALIDATORS[index].secret.hex())
        self.command = [client, f"--gethGenesis={folder / 'clique.json'}", f"--unlock={secret}"]
        self.command += [f"--dataDir={folder / str(index)}", f"--port={self.port}"]
        self.command += ["--rpc", "--rpcAddr=127.0.0.1", f"--rpcPort={self.rpc_port}"]
        self.command += ["--saveReceipts", "--logFile=false", "--discDns=false", "--discV4=false"]

    def start(self, *options):
        if self.process:
            self.process.kill()
            self.process.wait()
        with self.log.open("a") as log:
            self.logged = log.tell()
            self.process = subprocess.Popen(
                [*self.command, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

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

    async def know(self, peer):
        info = await peer.ask_until("admin_nodeInfo", accept=lambda info: info.get("id"))
        self.command.append(f"--bootnodes=enode://{info['id']}@127.0.0.1:{peer.port}")

    async def catch_up_and_mine(self):
        """If each sealed a block 1 before they met, each would wait for the other for ever.

        And one that seals before it has run the last block stops with an uncaught error.
        """
        self.start()
        await self.reached(1)
        await self.ask_until("eth_getBalance", "0x" + bytes(20).hex(), "latest")
        self.start("--mine")

    async def keep_running(self):
        while True:
            if b"Uncaught error" in self.log.read_bytes()[self.logged :]:  # on a busy machine
                await self.catch_up_and_mine()
            await asyncio.sleep(0.5)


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
    first, second = validators = [Validator(client, folder, index) for index in range(2)]
    first.start("--mine")
    await second.know(first)
    await second.catch_up_and_mine()
    await first.know(second)
    async with asyncio.TaskGroup() as tasks:
        for validator in validators:
            tasks.create_task(validator.keep_running())
        for validator, handle in zip(validators, handles, strict=True):
            await validator.reached(3)  # neither may seal two in a row, so they have met
            door = socket.socket(fileno=int(handle))
            server = await asyncio.start_server(partial(relay, validator.rpc_port), sock=door)
            tasks.create_task(server.serve_forever())
        print("ready", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
