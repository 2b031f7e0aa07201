"""Endpoints as operators write them."""

import random
import re
import socket
from contextlib import suppress

from fedjury.protocol.errors import FedjuryError

_ENDPOINT = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*)):([0-9]{1,5})")


def parse_endpoint(endpoint: str, any_host: bool = False) -> tuple[str, int]:
    """Split `host:port`. With `any_host`, `:port` stands for every interface."""
    match = _ENDPOINT.fullmatch(endpoint)
    if not (match and 0 < int(match[3]) < 65536 and (match[1] or match[2] or any_host)):
        raise FedjuryError(
            f"{endpoint!r} is not an endpoint; write it as host:port, "
            "with an IPv6 address in square brackets"
        )
    return match[1] or match[2], int(match[3])


def free_loopback_endpoints(count: int) -> list[str]:
    """From below the range of outgoing connections, so that none takes a port before its node."""
    endpoints: list[str] = []
    for port in random.SystemRandom().sample(range(10_000, 32_000), 22_000):
        if len(endpoints) == count:
            break
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            endpoints.append(f"127.0.0.1:{port}")
    return endpoints
