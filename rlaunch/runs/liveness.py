"""The two ways to tell that a process lives.

On this machine, its `Identity` says whether it exists. From any machine, a file that it keeps touching, its heartbeat,
says that it also works.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from msgspec import Struct

# Variables by which a run's processes are found, wherever they move.
# On every program, and so on all that it starts: the run's id and the process's name.
RUN_MARK = "RLAUNCH_RUN_ID"
PROCESS_MARK = "RLAUNCH_PROCESS"
# On the keeper, the tmux server and the supervisors: the run's directory.
KEEPER_MARK = "RLAUNCH_KEEPS"

# A process whose heartbeat has stood still for this long is frozen.
FROZEN_SECONDS = 15.0


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _birth(pid: int) -> str | None:
    """When the process began, in a form that setting the clock does not change. None once it has exited."""
    if sys.platform == "linux":
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        return None if fields[0] in b"ZX" else f"{_boot_id()}:{int(fields[19])}"
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.Error:
        return None


class Identity(Struct, frozen=True):
    """A pid alone will not do, since pids are reused."""

    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "Identity":
        return cls(pid, _birth(pid) or "")

    @classmethod
    def own(cls) -> "Identity":
        return cls.of(os.getpid())

    def is_alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def is_of_this_boot(self) -> bool:
        return sys.platform == "linux" and self.birth.startswith(_boot_id())

    def signal(self, *numbers: int) -> None:
        for number in numbers:
            if self.is_alive():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(self.pid, number)


def is_alive(identity: Identity | None) -> bool:
    return identity is not None and identity.is_alive()


class Stillness:
    """For how long a value has stayed the same. It compares no clocks, and time that we slept through is left out."""

    def __init__(self) -> None:
        self._value: object = None
        self._seen_at = time.monotonic()
        self._seconds = 0.0

    def observe(self, value: object) -> float:
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._seen_at, 2.0) if value == self._value else 0.0
        self._value, self._seen_at = value, now
        return self._seconds


def beat(heartbeat: Path) -> None:
    with suppress(OSError):
        heartbeat.touch()


def last_beat(heartbeat: Path) -> float:
    """When the file last changed, or 0."""
    try:
        with heartbeat.open("rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0


@contextmanager
def beating(heartbeat: Path) -> Iterator[None]:
    """Keep a heartbeat going through slow work. It takes a thread, so do not fork in the block."""
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(1):
            beat(heartbeat)

    (thread := threading.Thread(target=keep_beating)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def wait_while(condition: Callable[[], object], heartbeat: Path, patience: float = FROZEN_SECONDS) -> bool:
    """Wait for as long as the process that is to end `condition` keeps working. False if it fell silent first."""
    silence, pause = Stillness(), 0.01
    while condition():
        if silence.observe(last_beat(heartbeat)) > patience:
            return False
        time.sleep(pause := min(pause * 1.2, 0.2))
    return True
