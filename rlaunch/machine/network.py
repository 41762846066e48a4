"""This machine's own end of the way to another."""

import socket

import psutil


def address_towards(host: str) -> str:
    """Not by our own name, which Debian resolves to loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # only picks a route: nothing is sent
        return probe.getsockname()[0]


def interface_towards(host: str) -> str:

    own = address_towards(host)
    return next(name for name, addresses in psutil.net_if_addrs().items() if own in (a.address for a in addresses))
