"""Follows a user's script for the keeper: its scalars go to the store, and its return to the run's progress."""

import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from rlaunch.curves import sampling, tags
from rlaunch.curves.arrangement import Arrangement, arrange, reach
from rlaunch.curves.discovery import EventFiles
from rlaunch.curves.ingest import Ingest
from rlaunch.curves.printed import PrintedReturns
from rlaunch.curves.settings import ScriptMetricsSettings
from rlaunch.curves.store import Index, Store
from rlaunch.runs import metrics
from rlaunch.runs.records import ProcessRecord, Progress
from rlaunch.runs.rundir import RunDir

SLICE_SECONDS = 0.05
PASS_SECONDS = 1.0
PASS_SECONDS_PER_SERIES = 0.002
# Sampling the curve anew may take this share of a core.
CURVE_CPU_SHARE = 0.003
MAX_SHOWN_SCALARS = 200

Records = Mapping[str, ProcessRecord | None]


class _Reader:
    """One pass over everything, as a generator that yields wherever it can be paused."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._store = run, Store(run)
        self._settings = msgspec.convert(run.profile.require().get("metrics") or {}, ScriptMetricsSettings)
        stored = self._store.read_index()
        self.index = stored or Index()
        self.index.problem = None
        self.note_restarts([launch.time for launch in run.manifest().launches[1:]])
        self._files = EventFiles(run, skipped=[self._store.folder])
        self._ingest = Ingest(run, self.index, self._settings.tag)
        pattern = self._settings.pattern
        self._printed = PrintedReturns(run, pattern, self.index) if pattern else None
        self._named_tag = self._printed.tag if self._printed else self._settings.tag
        if stored is None:
            self._ingest.take_over_old_curve()
        self._has_news = bool(self.index.series)
        self._shown: object = None
        self._stale_curve: Arrangement | None = None
        self._next_curve = 0.0

    def note_restarts(self, times: list[float]) -> None:
        self.index.restarts += [moment for moment in times if moment not in self.index.restarts]

    def _publish(self) -> None:
        index, by_tag = self.index, self.index.by_tag()
        index.return_tag = tag = self._named_tag or tags.usual_return_tag(by_tag)
        index.window = self._settings.window or tags.default_window(tag or "")
        self._store.write_index(index)
        returns = by_tag.get(tag or "", [])
        # Supervisors take a write of the progress as a sign of life, so other scalars alone must not cause one.
        shown = len(by_tag), sum(series.count for series in (returns if tag else index.series))
        if shown == self._shown or not by_tag:
            return
        self._shown, self._stale_curve = shown, arrange(returns, index.restarts)
        latest = self._stale_curve.latest
        progress = sampling.row_at(self._store, latest, reach(latest), index.window)
        if progress is None:
            steps = 0 if tag else max(series.last_step for series in index.series)
            progress = Progress(steps, (self._run.progress.read() or Progress()).seconds)
        newest = (max(series, key=lambda one: one.last_time) for series in list(by_tag.values())[:MAX_SHOWN_SCALARS])
        scalars = {series.tag: series.latest for series in newest if series.latest is not None}
        self._run.progress.write(replace(progress, scalars=scalars))

    def _write_curve(self, arrangement: Arrangement) -> Iterator[None]:
        rows, spent, since = [], 0.0, time.process_time()
        for row in sampling.sample(self._store, arrangement.curve, self.index.window):
            rows.append(row)
            spent += time.process_time() - since
            yield
            since = time.process_time()
        metrics.write_all(self._run, rows)
        self._stale_curve, self._next_curve = None, time.monotonic() + spent / CURVE_CPU_SHARE

    def read(self, records: Records, last: bool) -> Iterator[None]:
        supervisors = [record.supervisor.pid for record in records.values() if record and record.supervisor.is_alive()]
        yield from self._files.refresh(supervisors, last)
        for grown in self._printed.refresh(last) if self._printed else ():
            if grown:
                self._files.paths[grown] = None
            yield
        for path in list(self._files.paths):
            for has_grown in self._ingest.read(path, last):
                self._has_news |= has_grown
                yield
        if self._has_news or (last and self._printed):
            self._publish()
            self._has_news = False
        if self._stale_curve and (last or time.monotonic() >= self._next_curve):
            yield from self._write_curve(self._stale_curve)


class ScriptFollower:
    """Neither method raises: a fault in reading goes to the keeper's log and to `doctor`, and the run goes on."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._records: Records = {}
        self._reader: _Reader | None = None
        self._pass: Iterator[None] | None = None
        self._next_pass = time.monotonic() + PASS_SECONDS / 2  # the run's start comes first
        self._reported: set[str] = set()

    def _recover(self, error: Exception) -> None:
        """Goes back to what the store holds, so that nothing is lost or taken twice."""
        self._reader = self._pass = None
        self._next_pass = time.monotonic() + 5 * PASS_SECONDS
        problem, store = f"reading the script's scalars failed: {type(error).__name__}: {error}", Store(self._run)
        with suppress(Exception):
            if type(error).__name__ not in self._reported:
                self._reported.add(type(error).__name__)
                traceback.print_exception(error)
            store.write_index(replace(store.read_index() or Index(), problem=problem))

    def _open(self) -> _Reader:
        self._reader = self._reader or _Reader(self._run)
        return self._reader

    def update(self, records: Records) -> None:
        """Works for at most about SLICE_SECONDS, and goes on from there at the next call."""
        self._records, now = records, time.monotonic()
        try:
            if crashes := [record.error_time for record in records.values() if record and record.error_time]:
                self._open().note_restarts(crashes)
            if self._pass is None and now >= self._next_pass:
                reader = self._open()
                self._next_pass = now + PASS_SECONDS + PASS_SECONDS_PER_SERIES * len(reader.index.series)
                self._pass = reader.read(records, last=False)
            for _ in self._pass or ():
                if time.monotonic() >= now + SLICE_SECONDS:
                    return
            self._pass = None
        except Exception as error:
            self._recover(error)

    def finish(self) -> None:
        """Reads all that is left, once the run's processes have ended."""
        for _ in range(2):
            try:
                for _ in self._pass or ():
                    pass
                for _ in self._open().read(self._records, last=True):
                    pass
                return
            except Exception as error:
                self._recover(error)
