"""A machine's line of waiting runs and sweeps, and whose turn it is.

An entry only points to a run or a sweep, whose own folder says what to start and whether it has been. So nothing starts
twice, and a line that was lost can be rebuilt.
"""

import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from rlaunch.common.errors import RunError, TryLater
from rlaunch.launch.runner_start import QueueFolder
from rlaunch.machine.cores import usable_core_count
from rlaunch.queue.room import Claim, Needs, Room, is_waiting, live_claims
from rlaunch.runs import home
from rlaunch.runs.files import Record, is_disk_full
from rlaunch.runs.liveness import Identity, last_beat, wait_while
from rlaunch.runs.presence import is_queued
from rlaunch.runs.rundir import RESERVE_BYTES, RunDir

QUEUE_FORMAT = 2
# The runner touches its record every second. These allow for a slow file server, and for clocks that disagree.
WATCH_SECONDS, SILENT_SECONDS = 10, 600
PAUSED = "`rlaunch queue --continue`"

Kind = Literal["run", "sweep"]


class Entry(Struct, kw_only=True, omit_defaults=True):
    kind: Kind
    name: str
    since: float = 0
    needs: Needs | None = None  # of a sweep's next run. None where it has none, or Slurm or a host finds the room
    after: str | None = None  # the run or sweep that has yet to finish
    problem: str | None = None  # a passing one, such as a host that is away
    parallel: int | None = None
    running: int = 0
    left: int = 1
    is_urgent: bool = False  # a sweep that was moved to the front stays there

    def claim(self, gpus: list[str]) -> Claim:
        needs = self.needs or Needs(cores=0)
        return Claim(
            name=self.name, cores=needs.cores, pinned=needs.pinned, memory=needs.memory, gpus=gpus,
            sharers=needs.sharers, sweep=self.name if self.kind == "sweep" else None,
        )  # fmt: skip


class Reservation(Struct, frozen=True):
    """Room that is kept for a run while a process starts it, so that no lock need be held meanwhile."""

    id: str
    claim: Claim
    by: Identity


class Line(Struct, kw_only=True):
    format: int = QUEUE_FORMAT
    entries: list[Entry] = []
    reservations: list[Reservation] = []

    def find(self, kind: Kind, name: str) -> Entry | None:
        return next((entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)), None)

    def drop(self, kind: Kind, name: str) -> None:
        self.entries = [entry for entry in self.entries if (entry.kind, entry.name) != (kind, name)]

    def append(self, entry: Entry) -> None:
        self.drop(entry.kind, entry.name)
        entry.since = entry.since or time.time()
        self.entries.append(entry)

    def reserve(self, claim: Claim) -> Reservation:
        self.reservations.append(reservation := Reservation(secrets.token_hex(8), claim, Identity.own()))
        return reservation

    def is_starting(self, entry: Entry) -> bool:
        claims = (reservation.claim for reservation in self.reservations)
        return any(claim.name == entry.name and bool(claim.sweep) == (entry.kind == "sweep") for claim in claims)


class Settings(Struct, frozen=True):
    format: int = QUEUE_FORMAT
    cores: int | None = None
    paused: bool = False


class Turn(NamedTuple):
    """`waits_for` is None if the entry's next run may start now, on `gpus`."""

    entry: Entry
    waits_for: str | None
    gpus: list[str]


@lru_cache(maxsize=16_384)
def _listed_at(path: str) -> RunDir:
    """Kept, since a long line is checked again and again."""
    return RunDir(Path(path))


def _still_waits(name: str, index: Path) -> bool:
    try:
        return is_queued(_listed_at(f"{index}/{name}")) or (
            (run := home.listed_run(name)) is not None and is_waiting(run)
        )
    except OSError:  # its folder cannot be read for now, which its turn will show
        return True


class Queue(QueueFolder):
    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.line_file = Record(self.path / "line.json", Line)
        self.settings_file = Record(self.path / "settings.json", Settings, durable=True)

    def settings(self) -> Settings:
        return self.settings_file.read() or Settings()

    def read(self) -> Line:
        """A damaged line reads as empty, and the runner puts its runs and sweeps back."""
        line = self.line_file.read()
        found = line.format if line else (Record(self.line_file.path, dict[str, Any]).read() or {}).get("format")
        if isinstance(found, int) and found > QUEUE_FORMAT:
            raise RunError(f"The queue in {self.path} has format {found}. Upgrade rlaunch to use it.")
        line = line or Line()
        line.reservations = [reservation for reservation in line.reservations if reservation.by.is_alive()]
        return line

    @contextmanager
    def changing(self) -> Iterator[Line]:
        with self.locked():
            line = self.read()
            yield line
            self.write(line)

    def write(self, line: Line) -> None:
        """With the lock held."""
        if line != (self.line_file.read() or Line()):
            self.line_file.write(line)

    def release(self, reservation: Reservation) -> None:
        with self.changing() as line:
            line.reservations = [other for other in line.reservations if other.id != reservation.id]

    def drop_ended_runs(self, line: Line) -> None:
        """Those that have started, or were cancelled or removed."""
        index = home.home() / "runs"
        line.entries = [entry for entry in line.entries if entry.kind == "sweep" or _still_waits(entry.name, index)]

    def room(self, line: Line) -> Room:
        """Call `drop_ended_runs` first."""
        claims = live_claims({entry.name for entry in line.entries if entry.kind == "run"})
        launchers = {claim.launcher for claim in claims}
        # A command's reservation has no name, and is done with once the run that it launched is live.
        claims += [one.claim for one in line.reservations if one.claim.name or one.by not in launchers]
        return Room(self.settings().cores or usable_core_count(), claims)

    def turns_now(self, *more: Entry) -> list[Turn]:
        self.drop_ended_runs(line := self.read())
        entries = [entry for entry in line.entries if not line.is_starting(entry)]
        return list(turns([*entries, *more], self.room(line), self.settings().paused))

    def waits_for(self, kind: Kind, name: str) -> str | None:
        return next((why for entry, why, _ in self.turns_now() if (entry.kind, entry.name) == (kind, name)), None)

    def has_heartbeat(self) -> bool:
        """Whether the queue of another machine is running."""
        path = self.runner.path
        before = last_beat(path)
        is_recent = time.time() - before < SILENT_SECONDS
        return is_recent and wait_while(lambda: last_beat(path) == before, path, WATCH_SECONDS) and path.exists()


def require_space(folder: Path) -> None:
    """A full disk is no fault of the run that meets it, so the run waits. Only writing shows a used-up quota."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            for _ in range(2):  # the first write may be a short one
                probe.write(bytes(RESERVE_BYTES))
    except OSError as error:
        if is_disk_full(error):
            raise TryLater(f"The disk that holds {folder} is full.") from None


def _other_than_room(entry: Entry, paused: bool) -> str | None:
    if entry.after:
        return f"{entry.after} to finish"
    if paused and entry.left:
        return PAUSED
    if entry.problem:
        return f"another try: {entry.problem}"
    if not entry.left:
        return "its running runs to end"
    if entry.parallel and entry.running >= entry.parallel:
        return f"one of its {entry.running} running runs to end"
    return None if entry.needs else "room on Slurm or a host"


def turns(entries: Sequence[Entry], room: Room, paused: bool = False) -> Iterator[Turn]:
    """Each entry in order, with what it waits for.

    An entry that has to wait keeps its share free, so later ones start only in what is left over and cannot starve
    it. It keeps nothing while other people's processes are what holds it up, or our machine would stand idle.
    """
    claims = list(room.live)
    overriding = {entry.name for entry in entries if entry.parallel}
    ahead: str | None = None
    must_yield_to: str | None = None
    for entry in entries:
        if (why := _other_than_room(entry, paused)) or (needs := entry.needs) is None:
            yield Turn(entry, why, [])
            continue
        if entry.parallel:  # it overrides the cores and the memory, and shares GPUs unless it asked for free ones
            fit = room.fit_gpus(needs, claims)
            fit = fit if needs.auto else fit._replace(lacks=[])
            if must_yield_to:
                yield Turn(entry, f"{must_yield_to} to start", [])
                continue
        else:
            fit = room.fit(needs, claims)
        waits_for = " and ".join(fit.lacks) or None
        if waits_for and ahead and not room.fit(needs, room.live).lacks:
            waits_for = f"{ahead} to start"
        yield Turn(entry, waits_for, fit.gpus)
        if fit.lacks and room.fit(needs, []).lacks:
            continue
        if fit.lacks and not entry.parallel and not must_yield_to:
            others = [claim for claim in claims if claim.sweep not in overriding]
            must_yield_to = None if room.fit(needs, others).lacks else entry.name
        if room.free_cores(claims):  # once none is left, further claims would change nothing
            claims.append(entry.claim(fit.gpus))
            ahead = entry.name
