"""Private networks for a run's nodes, with no way to anything else."""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedjury.scripts.benchmarks.results import AbsentError
from fedjury.scripts.drills.namespaces import enter, held, ip

Prefixes = dict[str, Sequence[str]]
"""For each node, a command that runs the rest of its line on that node's network."""
PACKET_BYTES = 24_000
"""With smaller ones, the switch would take much of the processor from the nodes."""


@dataclass(frozen=True)
class Line:
    """Each node has one, and all its connections share it."""

    megabits: int
    """A second, each way."""
    round_trip: float = 0.0
    """Seconds between any two nodes."""

    def __str__(self) -> str:
        delay = f" with {1000 * self.round_trip:g} ms" if self.round_trip else ""
        return f"{self.megabits:,} Mbit/s{delay}"


def host(number: int) -> str:
    """Of the node with this place, from 0. It is a loopback address wherever there is no line."""
    return f"127.0.1.{number + 1}"


@contextmanager
def network(names: Sequence[str], line: Line | None) -> Iterator[Prefixes]:
    """With no line, the nodes share one loopback device. Raises AbsentError."""
    unshare = ("unshare", "--map-root-user", "--net")
    if not shutil.which("tc") or subprocess.run([*unshare, "true"]).returncode:
        raise AbsentError("this run needs iproute2, and leave to make network namespaces")
    with ExitStack() as stack:
        hub = enter(stack.enter_context(held(*unshare)), "--net")
        if line is None:
            ip(hub, "link set lo up")
            yield dict.fromkeys(names, hub)
            return
        pids = [stack.enter_context(held(*hub, "unshare", "--net")) for _ in names]
        rate, pipe = line.megabits * 125_000, subprocess.PIPE
        program = (sys.executable, "-P", Path(__file__).with_name("switch.py"))
        command = map(str, (*hub, *program, rate, line.round_trip / 2, len(names)))
        switch = stack.enter_context(subprocess.Popen([*command], stdin=pipe, stdout=pipe))
        if not (switch.stdout and switch.stdout.readline()):
            raise AbsentError("shaped links need /dev/net/tun")
        prefixes: Prefixes = {n: enter(pid, "--net") for n, pid in zip(names, pids, strict=True)}
        burst = max(rate // 100, 2 * PACKET_BYTES)
        for number, (pid, prefix) in enumerate(zip(pids, prefixes.values(), strict=True)):
            ip(hub, f"link set {(port := f'port{number + 1}')} netns {pid}")
            setup = f"""
                echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet
                ip link set lo up
                ip address del 127.0.0.1/8 dev lo
                ip address add 127.0.0.1/32 dev lo
                ip address add {host(number)}/24 dev {port}
                ip link set {port} mtu {PACKET_BYTES} up
                tc qdisc add dev {port} root tbf rate {rate}bps burst {burst} latency 100ms
            """
            subprocess.run([*prefix, "sh", "-ec", setup], check=True)
        yield prefixes
