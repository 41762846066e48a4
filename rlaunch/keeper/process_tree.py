"""Finding and ending everything that a run's programs started, and nothing else."""

import ctypes
import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from rlaunch.runs.liveness import KEEPER_MARK, PROCESS_MARK, RUN_MARK, Identity

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Make orphaned descendants our children, so that none escapes by forking twice or calling setsid."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def close_inherited_files() -> None:
    """Only those that are open. A container may allow a billion, and some Pythons would try them one by one."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with suppress(OSError):
                os.close(descriptor)


def _environ(pid: int) -> dict[str, str]:
    try:
        return psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return {}


def _is_ours(pid: int) -> bool:
    """A keeper, a supervisor or the like. It and all below it are no part of a program, even one that started it."""
    try:
        return os.getsid(pid) == pid and KEEPER_MARK in _environ(pid)
    except OSError:
        return False


def _with_descendants(pids: Iterable[int], children: Callable[[int], list[int] | None]) -> list[Identity]:
    pending, found = list(pids), set[int]()
    while pending:
        if (pid := pending.pop()) not in found and not _is_ours(pid):
            found.add(pid)
            pending += children(pid) or []
    identities = map(Identity.of, sorted(found - {os.getpid()}))
    return [identity for identity in identities if identity.is_alive()]


def find_programs(
    run_id: str | None,
    names: Container[str | None] | None = None,
    known: Iterable[Identity | None] = (),
    parent: int | None = None,
) -> list[Identity]:
    """The marked processes, the `known` ones and `parent`'s children, with all of their descendants."""
    children = defaultdict(list)
    roots = [identity.pid for identity in known if identity and identity.is_alive()]
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
        environ = _environ(process.pid) if run_id else {}
        if run_id and environ.get(RUN_MARK) == run_id and (names is None or environ.get(PROCESS_MARK) in names):
            roots.append(process.pid)
    return _with_descendants([*roots, *children[parent]], children.get)


def _child_pids(pid: int) -> list[int] | None:
    """None where the system does not list them."""
    lists = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                lists.append(Path(f"/proc/{pid}/task/{thread}/children").read_bytes())
    return [int(word) for words in lists for word in words.split()] if lists else None


def own_programs() -> list[Identity] | None:
    """After `adopt_orphans`, all that we started. This is far quicker than `find_programs`, where Linux offers it."""
    children = _child_pids(os.getpid())
    while children is not None:
        found, before = _with_descendants(children, _child_pids), children
        if (children := _child_pids(os.getpid())) == before:  # or an orphan came to us meanwhile
            return found
    return None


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


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def children_of(parent: Identity) -> list[Identity]:
    try:
        return [Identity.of(child.pid) for child in psutil.Process(parent.pid).children()]
    except psutil.Error:
        return []
