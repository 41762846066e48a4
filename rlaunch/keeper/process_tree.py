"""Finding and ending everything that a run's programs started, and nothing else."""

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from rlaunch.runs.identity import Identity
from rlaunch.runs.marks import KEEPER_MARK, PROCESS_MARK, RUN_MARK

_PR_SET_CHILD_SUBREAPER = 36
ADOPTS_ORPHANS = sys.platform == "linux"


def adopt_orphans() -> None:
    """Make orphaned descendants our children, so that none escapes by forking twice or calling setsid."""
    if ADOPTS_ORPHANS:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def find_programs(
    run_id: str | None, name: str | None = None, known: Iterable[Identity | None] = (), parent: int | None = None
) -> list[Identity]:
    """The marked processes, the `known` ones and `parent`'s children, with all of their descendants.

    A keeper and what it started are never a program's, even when a supervisor or a program started it.
    """
    children = defaultdict(list)
    pending = [identity.pid for identity in known if identity and identity.is_alive()]
    for process in psutil.process_iter(["ppid", "environ"]):
        environ = process.info["environ"] or {}
        if KEEPER_MARK in environ and RUN_MARK not in environ:
            continue
        children[process.info["ppid"]].append(process.pid)
        if run_id and environ.get(RUN_MARK) == run_id and name in (None, environ.get(PROCESS_MARK)):
            pending.append(process.pid)
    pending += children.pop(parent, [])
    found = set()
    while pending:
        found.add(pid := pending.pop())
        pending += children.pop(pid, [])
    identities = (Identity.of(pid) for pid in found - {os.getpid()})
    return [identity for identity in identities if identity.is_alive()]


def wait_until_gone(
    identities: list[Identity], seconds: float, pause: Callable[[float], object] = time.sleep
) -> list[Identity]:
    """Those still alive when the time is up."""
    deadline = time.monotonic() + seconds
    while (identities := [i for i in identities if i.is_alive()]) and time.monotonic() < deadline:
        pause(0.03)
    return identities


def terminate(identities: list[Identity], grace: float, pause: Callable[[float], object] = time.sleep) -> None:
    for identity in identities:
        identity.signal(signal.SIGTERM, signal.SIGCONT)
    stubborn = wait_until_gone(identities, grace, pause)
    for identity in stubborn:
        identity.signal(signal.SIGKILL)
    wait_until_gone(stubborn, 2, pause)


def sweep(
    find: Callable[[], list[Identity]], grace: float, pause: Callable[[float], object] = time.sleep
) -> list[Identity]:
    """End what `find` gives until it gives nothing, since a dying process may fork. Returns survivors."""
    for attempt in range(5):
        if not (found := find()):
            return []
        terminate(found, 0 if attempt else grace, pause)
    return find()


def reap() -> tuple[dict[int, int], bool]:
    """Exit codes of the children that have ended, by pid, and whether any child is left."""
    codes: dict[int, int] = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return codes, True
            codes[pid] = os.waitstatus_to_exitcode(status)
    return codes, False


def child_pids(pid: int) -> list[int] | None:
    """None where the system does not list them. This is far quicker than looking at every process."""
    try:
        lists = [path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return None
    return [int(word) for words in lists for word in words.split()] if lists else None


def children_of(parent: Identity) -> list[Identity]:
    try:
        return [Identity.of(child.pid) for child in psutil.Process(parent.pid).children()]
    except psutil.Error:
        return []
