"""The released homes still run, and go on from where they stopped."""

import re
import select
import socket
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event

from tests.released.records import OUTPUTS, assert_audit_agrees

HOMES = ("north", "south")
JOB = """
name = "again"
rounds = 1
privacy = "open"
start = "screening"
settings = { class_counts = { clear = 5, mild = 3, severe = 1 } }
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def listen_on_a_free_port(home, taken):
    """Return the address that the ledger lists for the home, and the port that stands for it."""
    door = taken.enter_context(socket.socket())
    # While it is bound, the port goes to nobody else. This lets the daemon listen on it meanwhile.
    door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    door.bind(("127.0.0.1", 0))
    port = door.getsockname()[1]
    if sys.platform != "linux":
        door.close()
    settings = Path(home, "node.toml")
    text = re.sub(r"(?m)^listen = .*", f'listen = "127.0.0.1:{port}"', settings.read_text())
    text += '\n[policy]\nprivacy = ["open"]\n'  # The changelog's upgrade step.
    settings.write_text(text.replace('dashboard = "auto"', 'dashboard = "off"'))
    return tomllib.loads(text)["advertise"][0], port


@contextmanager
def forwarding(proxy, ports):
    """Serve as an HTTP CONNECT proxy that leads each listed address to its port, and no other."""
    done = Event()

    def tunnel(near):
        with near, suppress(OSError):
            near.settimeout(30)
            request = near.recv(4096).decode().split()
            if len(request) < 2 or request[1] not in ports:
                return
            with socket.create_connection(("127.0.0.1", ports[request[1]]), 30) as far:
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while not done.is_set():
                    for end in select.select([near, far], [], [], 0.1)[0]:
                        if not (data := end.recv(65536)):
                            return
                        (far if end is near else near).sendall(data)

    def accept():
        while not done.is_set():
            if select.select([proxy], [], [], 0.1)[0]:
                threads.submit(tunnel, proxy.accept()[0])

    proxy.listen()
    with ThreadPoolExecutor(16) as threads:
        threads.submit(accept)
        try:
            yield
        finally:
            done.set()


def test_the_daemons_link_serve_the_auditor_and_train_on(fedjury, tokens, proxy):
    with ExitStack() as stack:
        ports = dict(listen_on_a_free_port(home, stack) for home in HOMES)
        stack.enter_context(forwarding(proxy, ports))
        for home in HOMES:
            run = [sys.executable, "-P", "-m", "fedjury.node", "run", home]
            stack.callback(stack.enter_context(subprocess.Popen(run)).terminate)
        until(lambda: fedjury("status south")["linked"] == ["north"])
        until(lambda: fedjury("status north")["linked"] == ["south"])

        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        fedjury(f"collect office collected --pass {tokens['pass']} --proxy {url}")
        assert_audit_agrees(
            fedjury(f"audit collected --offline --block {tokens['block']}"),
            OUTPUTS["audit bundle --offline --block {block}"]["output"],
        )

        Path("job.toml").write_text(JOB)
        job = fedjury("submit south job.toml")
        assert job["job"]["model"] == OUTPUTS["predict south new.csv"]["output"]["model"]
        fedjury(f"approve north --job {job['id']} --yes")
        for home in HOMES:
            until(lambda home=home: "again" in fedjury(f"status {home}")["deployed"])
    assert fedjury("block south 5") == OUTPUTS["block south 5"]["output"]
    fedjury("audit south --offline")
