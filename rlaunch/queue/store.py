"""The queue on disk: a folder for each machine, with a file for each run or sweep that waits."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError
from rlaunch.launch import plan
from rlaunch.machine.cores import usable_core_count
from rlaunch.queue.needs import Needs
from rlaunch.queue.standby import start_runner
from rlaunch.runs import home
from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.identity import Identity, is_alive
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.presence import SILENT_MACHINE_SECONDS

QUEUE_FORMAT = 1
LOCK_SECONDS = 600
PULSE_SECONDS, WATCH_SECONDS = 1.0, 10.0
JOB_VARIABLE = "SLURM_JOB_ID"

Kind = Literal["run", "sweep"]


class Entry(Struct, frozen=True, kw_only=True):
    """A place in the line. The run's or the sweep's own folder says what to start, and whether it has been."""

    format: int = QUEUE_FORMAT
    kind: Kind
    name: str
    ticket: int = 0
    since: float = 0
    needs: Needs | None = None  # of a sweep's next run, or None once it has no more to start
    parallel: int | None = None
    on_cluster: bool = False
    running: int = 0
    left: int = 1


class Settings(Struct, frozen=True):
    format: int = QUEUE_FORMAT
    cores: int | None = None


@cache
def this_machine() -> str:
    """Kept, since a laptop's name changes with its network."""
    return socket.gethostname()


def queue_name(host: str, environ: Mapping[str, str]) -> str:
    """A Slurm job has cores and GPUs of its own, and ends all that was started in it. So it has its own queue."""
    job = environ.get(JOB_VARIABLE)
    return home.tidy_name(host) + (f"-job-{home.tidy_name(job)}" if job else "")


class QueueDir:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or queue_name(this_machine(), os.environ)
        self.path = home.home() / "queue" / self.name
        self.waiting = self.path / "waiting"
        self.settings = Record(self.path / "settings.json", Settings, durable=True)
        self.runner = Record(self.path / "runner.json", Identity)
        self.log = self.path / "runner.log"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Held to change the queue, and from choosing a run's GPUs until the run has them."""
        self.waiting.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + LOCK_SECONDS
        while not (lock := try_lock(self.path / "queue.lock")):
            if time.monotonic() > deadline:
                raise RunError(f"Another rlaunch process has held {self.path / 'queue.lock'} for {LOCK_SECONDS} s.")
            time.sleep(0.01)
        with lock:
            yield

    def cores(self) -> int:
        return (self.settings.read() or Settings()).cores or usable_core_count()

    def record(self, kind: Kind, name: str) -> Record[Entry]:
        return Record(self.waiting / f"{kind}-{name}.json", Entry, durable=True)

    def entries(self) -> list[Entry]:
        """In order. A damaged one is left out, and the runner puts its run or sweep back."""
        entries = []
        for path in self.waiting.glob("[rs]*.json"):
            entry = Record(path, Entry).read()
            found = entry.format if entry else (Record(path, dict[str, Any]).read() or {}).get("format")
            if isinstance(found, int) and found > QUEUE_FORMAT:
                raise RunError(f"The queue in {self.path} has format {found}. Upgrade rlaunch to use it.")
            if entry:
                entries.append(entry)
        return sorted(entries, key=lambda entry: (entry.ticket, entry.name))

    def put(self, entry: Entry) -> None:
        self.record(entry.kind, entry.name).write(entry)

    def append(self, entry: Entry) -> None:
        """Put the entry at the end of the line."""
        last = max((other.ticket for other in self.entries()), default=0)
        self.put(replace(entry, ticket=last + 1, since=entry.since or time.time()))

    def drop(self, entry: Entry) -> None:
        self.record(entry.kind, entry.name).remove()

    def is_running(self) -> bool:
        return is_alive(self.runner.read())

    def _last_pulse(self) -> float:
        try:
            with self.runner.path.open("rb"):  # opening makes NFS look again
                return self.runner.path.stat().st_mtime
        except OSError:
            return 0

    def has_pulse(self) -> bool:
        """Whether the queue of another machine is running. Its runner keeps touching its record."""
        before, deadline = self._last_pulse(), time.monotonic() + WATCH_SECONDS
        while time.time() - before < SILENT_MACHINE_SECONDS and time.monotonic() < deadline:
            time.sleep(0.1)
            if self._last_pulse() != before:
                return True
        return False

    def ensure_runner(self) -> None:
        """With the lock held. The runner has its own session, so it outlives the terminal."""
        if self.is_running():
            return
        # The mark keeps a run that queues another from taking the runner for one of its own programs.
        environ = plan.caller_environ() | {"RLAUNCH_HOME": str(home.home()), KEEPER_MARK: ""}
        with open(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as log:
            self.runner.write(Identity.of(start_runner(environ, log)))
