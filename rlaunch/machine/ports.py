"""Free ports, held until the programs that will listen on them have started."""

import errno
import itertools
import random
import socket
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from rlaunch.common.errors import RunError

TENSORBOARD_PORTS = range(6006, 6106)
# Below the range that the kernel gives to outgoing connections, which could take a port at any time.
OTHER_PORTS = range(20000, 32000)


def is_free(port: int) -> bool:
    for family, address in ((socket.AF_INET, "0.0.0.0"), (socket.AF_INET6, "::")):
        try:
            with socket.socket(family) as probe:
                probe.bind((address, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
    return True


def has_listener(port: int) -> bool:
    """Whether something listens. Where possible we do not connect: some servers accept only once."""
    if sys.platform != "linux":
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == "0A" and local.endswith(f":{port:04X}"):
                return True
    return False


def is_usable(port: int) -> bool:
    """A port that was asked for by number may still have closed connections lingering."""
    return is_free(port) or (port >= 1024 and not has_listener(port))


def reserve(port: int) -> socket.socket | None:
    """A token that only one process on the machine can hold, and that leaves the TCP port itself free."""
    on_linux = sys.platform == "linux"
    token = socket.socket(socket.AF_UNIX) if on_linux else socket.socket(type=socket.SOCK_DGRAM)
    try:
        token.bind(f"\0rlaunch-port-{port}" if on_linux else ("127.0.0.1", port))
    except OSError:
        token.close()
        return None
    return token


def holder(port: int) -> str:
    try:
        for connection in psutil.net_connections("tcp"):
            if connection.laddr and connection.laddr.port == port and connection.pid:
                return f"{psutil.Process(connection.pid).name()} (pid {connection.pid})"
    except psutil.Error:
        pass
    return "another user's process, or a run that is starting"


class Ports:
    def __init__(self, fixed: dict[str, int], previous: dict[str, int] | None = None, insist: bool = True) -> None:
        """Without `insist`, as in a dry run, a fixed port is planned even while it is taken."""
        self._insist = insist
        self.chosen: dict[str, int] = {}
        self.tokens: list[socket.socket] = []
        self._fixed, self._previous = fixed, previous or {}

    def _candidates(self, name: str) -> Iterable[int]:
        preferred = [self._previous[name]] if name in self._previous else []
        others = (random.choice(OTHER_PORTS) for _ in range(10_000))
        ports = itertools.chain(preferred, TENSORBOARD_PORTS if name == "tb" else [], others)
        return (port for port in ports if port not in self._fixed.values() and is_free(port))

    def choose(self, names: Iterable[str]) -> dict[str, int]:
        for name in names:
            fixed = self._fixed.get(name)
            if fixed and not self._insist:
                self.chosen[name] = fixed
                continue
            for port in filter(is_usable, [fixed]) if fixed else self._candidates(name):
                if token := reserve(port):
                    self.chosen[name] = port
                    self.tokens.append(token)
                    break
            else:
                raise RunError(
                    f"Port {fixed} (ports.{name}) is held by {holder(fixed)}. "
                    f"Add --set ports.{name}=null to take a free one."
                    if fixed
                    else "No TCP port is free. See what holds them with `ss -tanp`."
                )
        return self.chosen

    def __enter__(self) -> "Ports":
        return self

    def __exit__(self, *_: object) -> None:
        for token in self.tokens:
            token.close()
