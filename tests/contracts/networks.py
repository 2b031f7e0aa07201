"""Outside chains for the tests, on loopback or in a network namespace of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.programs import require

ROOT = Path(__file__).resolve().parents[2]


def npm_program(name):
    require("node", "install Node.js")
    return require(str(ROOT / "node_modules" / ".bin" / name), "run `npm ci`")


@contextmanager
def running(command, **options):
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options
    )
    with process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def anvil(folder, funded, *options):
    """Yield the URL of a chain on which gas costs, and only `funded` has coins."""
    genesis = folder / "anvil.json"
    alloc = {"0x" + funded.hex(): {"balance": hex(10**24)}}
    genesis.write_text(
        json.dumps({"config": {"chainId": 4242}, "gasLimit": hex(30_000_000), "alloc": alloc})
    )
    command = [npm_program("anvil"), "--host=127.0.0.1", "--port=0", "--hardfork=london"]
    command += ["--init", str(genesis), "--cache-path", str(folder / "cache"), *options]
    with running(command) as process:
        listening = next(line for line in process.stdout if line.startswith("Listening on"))
        # Left unread, its log of every request would fill the pipe and stop it.
        with running(["tail"], stdin=process.stdout):
            yield f"http://{listening.split()[-1]}"


@contextmanager
def clique(folder, funded):
    """Yield the URLs of two peered validators. Their peer ports bind every interface."""
    client = npm_program("ethereumjs")
    require("ip", "install iproute2")
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        handles = [listener.fileno() for listener in listeners]
        command = [require("unshare", "install util-linux"), "--map-root-user", "--net"]
        command += [sys.executable, str(Path(__file__).with_name("clique_network.py"))]
        command += [client, str(folder), funded.hex(), *map(str, handles)]
        process = stack.enter_context(running(command, pass_fds=handles))
        assert process.stdout.readline() == "ready\n", "the validators did not start; see stderr"
        yield [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
