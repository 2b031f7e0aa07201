"""Private networks and disks. Each namespace lasts as long as a `cat` that this process feeds."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fedjury.node.config.home import Home
from fedjury.scripts.drills.sites import DrillSite, expect


@contextmanager
def held(*unshare: str) -> Iterator[int]:
    pipe = subprocess.PIPE
    with subprocess.Popen([*unshare, "cat"], stdin=pipe, stdout=pipe, bufsize=0) as holder:
        assert holder.stdin and holder.stdout
        holder.stdin.write(b"\n")
        expect(holder.stdout.read(1), "this system does not let users make namespaces")
        yield holder.pid


def enter(pid: int, kind: str) -> tuple[str, ...]:
    return ("nsenter", f"--target={pid}", "--user", "--preserve-credentials", kind)


def ip(prefix: Sequence[str], *lines: str) -> None:
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(lines).encode(), check=True)


class Switch:
    def __init__(self, prefix: Sequence[str], sites: Sequence[DrillSite]) -> None:
        self._prefix = prefix
        self._ports = {site.name: f"port{number}" for number, site in enumerate(sites, 1)}

    def cut(self, site: DrillSite) -> None:
        """Its packets vanish, and nothing tells it so."""
        ip(self._prefix, f"link set {self._ports[site.name]} nomaster")

    def reconnect(self, site: DrillSite) -> None:
        ip(self._prefix, f"link set {self._ports[site.name]} master switch")


@contextmanager
def network(sites: Sequence[DrillSite]) -> Iterator[Switch]:
    """Give the sites the addresses 10.0.0.1, 10.0.0.2 and so on, with no way to anything else."""
    with ExitStack() as stack:
        hub = enter(stack.enter_context(held("unshare", "--map-root-user", "--net")), "--net")
        ip(hub, "link add name switch type bridge", "link set switch up")
        for number, site in enumerate(sites, 1):
            pid = stack.enter_context(held(*hub, "unshare", "--net"))
            site.prefix = enter(pid, "--net")
            ip(
                hub,
                f"link add name port{number} type veth peer name eth0 netns {pid}",
                f"link set port{number} master switch up",
            )
            ip(
                site.prefix,
                f"address add 10.0.0.{number}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            )
        yield Switch(hub, sites)


@contextmanager
def small_disk(site: DrillSite, mebibytes: int) -> Iterator[None]:
    """Move the site's home onto a disk of its own, which only the site sees, and then back."""
    home = site.home.folder
    outside = Path(f"{home}-outside")
    home.rename(outside)
    home.mkdir()
    with held("unshare", "--map-root-user", "--mount") as pid:
        site.prefix = enter(pid, "--mount")
        site.control_home = Home(Path(f"/proc/{pid}/root{home}"))
        site.run("mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "disk", home)
        site.run("cp", "-a", f"{outside}/.", home)
        yield
        site.run("find", outside, "-mindepth", "1", "-delete")
        site.run("cp", "-a", f"{home}/.", outside)
    site.prefix, site.control_home = (), site.home
    outside.replace(home)
