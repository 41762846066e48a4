"""Starting a program as a fork of a supervisor that already holds its imports."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path

from rlaunch.runs.marks import KEEPER_MARK, PROCESS_MARK, RUN_MARK
from rlaunch.runs.records import Process

# /proc shows the arguments and environment that a process was born with. A loader is born with room for its forks'.
ROOM_VARIABLE, ROOM = "RLAUNCH_ROOM", " " * 128
_HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)


@dataclass
class Fork:
    pid: int
    returncode: int | None = None


class BecameProgram(BaseException):
    """Raised in the fork. It unwinds the supervisor's stack, so that the program starts and exits as any other does."""

    def __init__(self, process: Process) -> None:
        self.process = process


def fork_program(process: Process, terminal: int, prepare: Callable[[], None]) -> Fork:
    """Signals wait until `take_over` has removed the supervisor's handlers."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
    if pid:
        return Fork(pid)
    for descriptor in range(3):
        os.dup2(terminal, descriptor)
    prepare()
    raise BecameProgram(process)


def _birth_addresses() -> tuple[int, int, int, int]:
    """Where the arguments begin and end in memory, and then the environment: fields 48 to 51 in proc_pid_stat(5)."""
    first, second, third, fourth = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:49])
    return first, second, third, fourth


def can_show_forks() -> bool:
    """Some sandboxes hide the addresses."""
    return all(_birth_addresses())


def _overwrite(address: int, size: int, words: list[str]) -> None:
    import ctypes

    ctypes.memmove(address, os.fsencode("\0".join(words))[: size - 1].ljust(size, b"\0"), size)


def _show_as(process: Process) -> None:
    """`ps` and htop get the program's own command, and whoever looks for the run's programs gets its marks."""
    arguments, arguments_end, environment, _ = _birth_addresses()
    _overwrite(arguments, arguments_end - arguments, process.argv)
    room = f"{ROOM_VARIABLE}={ROOM}".encode()
    marks = "".join(f"{mark}={process.env[mark]}\0" for mark in (RUN_MARK, PROCESS_MARK))
    # An empty entry would end the environment early, so what is left of the room stays a variable.
    rest = f"{marks}{ROOM_VARIABLE}=".ljust(len(room))
    _overwrite(environment + Path("/proc/self/environ").read_bytes().index(room), len(room) + 1, [rest])
    Path("/proc/self/comm").write_text(os.path.basename(process.argv[0]))


def take_over(process: Process) -> None:
    """In the fork, once nothing refers to the supervisor: leave the process as if it had just been started."""
    signal.set_wakeup_fd(-1)
    gc.collect()  # the supervisor's files must close now, before their descriptors are used again
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    del os.environ[KEEPER_MARK], os.environ[ROOM_VARIABLE]
    os.environ.update({mark: process.env[mark] for mark in (RUN_MARK, PROCESS_MARK)})
    _show_as(process)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # it is a terminal now
    for number in _HANDLED:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
