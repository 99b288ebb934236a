"""Delays the links of namespace hosts, where the kernel has no netem. hosts.sh starts it.

usage: delay_relay.py HOSTS DELAY_US

For each host I, it makes the tap devices hostI and portI, and passes frames between them. Those
from hostI wait DELAY_US microseconds. It returns when the devices exist, and goes on in the
background until it is killed. It needs only the standard library, since sudo resets PATH.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF = 0x400454CA
TUNSETOFFLOAD = 0x400454D0
IFF_TAP = 0x0002
IFF_NO_PI = 0x1000
IFF_VNET_HDR = 0x4000
TUN_F_CSUM = 0x01
TUN_F_TSO4 = 0x02

LARGEST_FRAME_BYTES = 1 << 17


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(tap, TUNSETIFF, request)
    # With offloads, TCP hands over up to 64 kB at once, as to a veth. That makes Python fast
    # enough.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def deliver(tap: int, frame: bytes) -> None:
    # A device refuses frames until it is brought up.
    with contextlib.suppress(OSError):
        os.write(tap, frame)


def relay(port_of: dict[int, int], delay_s: float) -> None:
    """Passes frames between each host's tap and its port forever, and delays those from hosts."""
    host_of = {port: host for host, port in port_of.items()}
    taps = [*port_of, *host_of]
    # All frames wait equally long, so one queue keeps both their times and their order.
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout_s = max(0.0, waiting[0][0] - time.monotonic()) if waiting else None
        for tap in select.select(taps, [], [], timeout_s)[0]:
            frame = os.read(tap, LARGEST_FRAME_BYTES)
            if tap in port_of:
                waiting.append((time.monotonic() + delay_s, port_of[tap], frame))
            else:
                deliver(host_of[tap], frame)
        if waiting and waiting[0][0] <= time.monotonic():
            _, port, frame = waiting.popleft()
            deliver(port, frame)


def detach() -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nothing, stream)
    # Ask for real-time priority, or busy ranks would add to the delay. A container may forbid it.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))


def main() -> None:
    hosts, delay_us = map(int, sys.argv[1:])
    try:
        port_of = {
            open_tap(f"host{index}"): open_tap(f"port{index}") for index in range(1, hosts + 1)
        }
    except OSError as error:
        sys.exit(f"error: {error}")
    detach()
    relay(port_of, delay_us / 1e6)


if __name__ == "__main__":
    main()
