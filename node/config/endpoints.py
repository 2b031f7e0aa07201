"""Endpoints as operators write them."""

import ipaddress
import random
import re
import socket
from contextlib import suppress

from fedjury.protocol.errors import FedjuryError

DEFAULT_PORT = 7470
MAX_ENDPOINTS = 8

_HOST_NAME = r"(?:[\w-]{1,63}\.)*(?:[\w-]{1,63})?"
_ENDPOINT = re.compile(rf"(?:\[([0-9A-Fa-f:.]+)\]|({_HOST_NAME})):([0-9]{{1,5}})")


def parse_endpoint(endpoint: str, any_host: bool = False) -> tuple[str, int]:
    """Split `host:port`. With `any_host`, `:port` stands for every interface."""
    if match := _ENDPOINT.fullmatch(endpoint):
        six, host, port = match[1], match[1] or match[2], int(match[3])
        if 0 < port < 65536 and (host or any_host) and (not six or _is_ipv6(six)):
            return host, port
    raise FedjuryError(
        f"{endpoint[:300]!r} is not an endpoint; write it as host:port, "
        "with an IPv6 address in square brackets"
    )


def with_port(address: str, port: int) -> str:
    """Complete an address that lacks its port."""
    if _is_ipv6(address):
        return f"[{address}]:{port}"
    return f"{address}:{port}" if ":" not in address or address.endswith("]") else address


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def free_loopback_endpoints(count: int) -> list[str]:
    """From below the range of outgoing connections, so that none takes a port before its node."""
    endpoints: list[str] = []
    for port in random.SystemRandom().sample(range(10_000, 32_000), 22_000):
        if len(endpoints) == count:
            break
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            endpoints.append(f"127.0.0.1:{port}")
    return endpoints
