"""Stopping all that a program started, in an order that lets a trainer save its work.

The shells and the programs that they run get the signal at once. Two kinds of process get it later: a program's
own children, such as its environments, which it may need while it saves, and the reader of a pipe, such as `tee`,
without which the writer's next `print` would fail.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from rlaunch.keeper import process_tree
from rlaunch.runs.identity import Identity

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "csh", "tcsh", "fish"}
# For how long a program may keep its children, in case it only waits for them.
HEAD_START_SECONDS = 5.0
# For a reader to reach the end of its pipe, and exit by itself.
FLUSH_SECONDS = 0.5

Pause = Callable[[float], object]


class Member(NamedTuple):
    identity: Identity
    parent: int
    is_shell: bool
    reads: str | None  # the pipe that is its standard input
    writes: set[str | None]


def _pipe(pid: int, descriptor: int) -> str | None:
    with suppress(OSError):
        if (target := os.readlink(f"/proc/{pid}/fd/{descriptor}")).startswith("pipe:"):
            return target
    return None


def _describe(identity: Identity) -> Member:
    pid, parent, is_shell = identity.pid, 0, False
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        parent = process.ppid()
        is_shell = os.path.basename(process.exe()) in SHELLS or process.name() in SHELLS
    return Member(identity, parent, is_shell, _pipe(pid, 0), {_pipe(pid, 1), _pipe(pid, 2)} - {None})


def _disposition(pid: int, field: str, number: int) -> bool:
    """Whether the signal is in the process's set of caught (`SigCgt`) or ignored (`SigIgn`) ones, on Linux."""
    with suppress(OSError, ValueError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().partition(f"\n{field}:".encode())[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def signal_for(member: Member, wanted: str | None, by_keyboard: bool) -> int:
    """With no `stop_signal`, Ctrl-C reaches a program as SIGINT, unless the program has prepared for SIGTERM."""
    pid = member.identity.pid
    if wanted is None and by_keyboard and not member.is_shell and not _disposition(pid, "SigCgt", signal.SIGTERM):
        wanted = "INT"
    # A shell starts its background jobs with SIGINT ignored.
    return signal.SIGINT if wanted == "INT" and not _disposition(pid, "SigIgn", signal.SIGINT) else signal.SIGTERM


def _is_a_programs_child(member: Member, members: dict[int, Member], alive: dict[int, Member]) -> bool:
    """Whether a process that is no shell stands above it, and still lives."""
    while member.parent in members:
        member = members[member.parent]
        if not member.is_shell and member.identity.pid in alive:
            return True
    return False


def _reads_a_pipeline(member: Member, members: dict[int, Member], alive: dict[int, Member]) -> bool:
    """Whether a shell has connected its input to a process that still lives."""
    parent = members.get(member.parent)
    if member.reads is None or (parent and not parent.is_shell and member.reads not in parent.writes):
        return False
    return any(member.reads in other.writes for other in alive.values())


class OrderlyStop:
    def __init__(self, wanted: str | None, by_keyboard: bool, timeout: float, pause: Pause) -> None:
        self._wanted, self._by_keyboard, self._timeout, self._pause = wanted, by_keyboard, timeout, pause

    def _signal_in_turn(self, found: list[Identity]) -> float:
        """Until all have exited or the time is up. Each gets the whole timeout. Returns the deadline."""
        began, head_start = time.monotonic(), min(self._timeout / 2, HEAD_START_SECONDS)
        # Parents come first, so that a shell cannot go on to its next command.
        members = {one.pid: _describe(one) for one in sorted(found, key=lambda identity: identity.pid)}
        signalled, deadline, fed_at = set[int](), began + self._timeout, dict[int, float]()
        while alive := {pid: member for pid, member in members.items() if member.identity.is_alive()}:
            if (now := time.monotonic()) > deadline:
                break
            for pid, member in alive.items():
                if _reads_a_pipeline(member, members, alive):
                    fed_at[pid] = now
                is_needed = now < began + head_start and _is_a_programs_child(member, members, alive)
                if pid in signalled or is_needed or now < fed_at.get(pid, -FLUSH_SECONDS) + FLUSH_SECONDS:
                    continue
                member.identity.signal(signal_for(member, self._wanted, self._by_keyboard), signal.SIGCONT)
                signalled.add(pid)
                deadline = max(deadline, min(now, began + head_start) + self._timeout)
            self._pause(0.03)
        return deadline

    def run(self, found: list[Identity], find: Callable[[], list[Identity]]) -> bool:
        """Stop `found`. What they start meanwhile, such as an upload, may finish. Whether any had to be killed."""
        deadline = self._signal_in_turn(found)
        while (left := find()) and time.monotonic() < deadline:
            process_tree.wait_until_gone(left, deadline - time.monotonic(), self._pause)
        if left:
            process_tree.sweep(find, 0, self._pause)
        return bool(left)
