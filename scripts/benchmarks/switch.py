"""A network switch in a process of its own, since not every kernel has netem to delay packets.

The arguments are the bytes a second that a node receives, the delay in seconds, and the number of
nodes. It makes the devices `port1`, `port2` and so on, for addresses that end in those numbers.
"""

import fcntl
import heapq
import os
import select
import struct
import sys
import time
from contextlib import suppress

QUEUE_SECONDS = 0.1
"""A packet that would wait longer for a line is dropped."""

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADER, _CHECKSUMS_AND_SEGMENTS = 0x5001, 0x3
_DESTINATION = 10 + 19
"""The last byte of that address, behind the offload header."""


def _device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _CHECKSUMS_AND_SEGMENTS)
    return device


def main(rate: float, delay: float, nodes: int) -> None:
    """Ends with its standard input."""
    ports = {number: _device(f"port{number}") for number in range(1, nodes + 1)}
    free_at, flying = dict.fromkeys(ports, 0.0), list[tuple[float, int, bytes]]()
    print(flush=True)
    while True:
        wait = max(0, flying[0][0] - time.monotonic()) if flying else None
        ready = select.select([0, *ports.values()], [], [], wait)[0]
        if 0 in ready:
            return
        now = time.monotonic()
        for device in ready:
            packet = os.read(device, 1 << 17)
            if (to := packet[_DESTINATION]) in ports and free_at[to] < now + QUEUE_SECONDS:
                free_at[to] = max(now, free_at[to]) + len(packet) / rate
                heapq.heappush(flying, (free_at[to] + delay, to, packet))
        while flying and flying[0][0] <= now:
            _, to, packet = heapq.heappop(flying)
            with suppress(OSError):  # Its device is not up yet.
                os.write(ports[to], packet)


if __name__ == "__main__":
    main(float(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
