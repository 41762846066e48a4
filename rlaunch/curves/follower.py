"""Follows a user's script for the keeper: its logs go to the store, and its return to the run's progress."""

import csv
import glob
import math
import os
import re
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from rlaunch.curves import printed, tags
from rlaunch.curves.arrangement import reach
from rlaunch.curves.discovery import Log, Logs, is_event_file
from rlaunch.curves.reading import RETURN, Curves
from rlaunch.curves.settings import stored_settings
from rlaunch.curves.store import Source, Store
from rlaunch.runs import metrics
from rlaunch.runs.records import ProcessRecord, Progress
from rlaunch.runs.rundir import RunDir

SLICE_SECONDS = 0.05
PASS_SECONDS = 1.0
PASS_SECONDS_PER_SERIES = 0.002
MAX_IDLE_PAUSE = 10.0
# Writing metrics.jsonl anew may take this share of a core.
SUMMARY_CPU_SHARE = 0.001
SUMMARY_ROWS = 501
MAX_SHOWN_SCALARS = 200

Records = Mapping[str, ProcessRecord | None]


class _Reader:
    """One pass over everything, as a generator that yields wherever it can be paused."""

    def __init__(self, run: RunDir, is_revisit: bool = False) -> None:
        from rlaunch.curves.ingest import Ingest  # protobuf, which only this process of a run needs

        self._run, self._store, self._is_revisit = run, Store(run, for_writing=True), is_revisit
        self.settings, self.index = stored_settings(run), self._store.index
        self.index.problem = None
        self.note_restarts([launch.time for launch in run.manifest().launches[1:]])
        self.logs, self._ingest = Logs(run), Ingest(run, self._store, self.settings)
        for key in self.index.sources:
            if (is_revisit or not os.path.isabs(key)) and ".." not in Path(key).parts and not key.endswith(".values"):
                self.logs.take(run.path / key)
        self._seen: dict[str, tuple[object, float, float]] = {}  # each log's state, and when it changed and was seen
        self._has_news = bool(self.index.series)
        self._shown: object = None
        self._summary_is_stale, self._next_summary = False, 0.0

    def note_restarts(self, times: list[float]) -> None:
        self.index.restarts += [moment for moment in times if moment not in self.index.restarts]

    def _named_files(self) -> list[str]:
        """`metrics.file`, in each folder that it may be relative to."""
        manifest, profile = self._run.manifest(), self._run.profile.require()
        values = {"run_dir": self._run.output, "seed": manifest.seed, "name": manifest.name}
        values |= {f"vars.{name}": value for name, value in profile.get("vars", {}).items()}

        def filled(text: str) -> str:
            return os.path.expanduser(re.sub(r"\{([^{}]+)\}", lambda key: str(values.get(key[1], key[0])), text))

        own = [filled(process.get("cwd") or profile.get("cwd") or "") for process in profile["processes"].values()]
        folders = {os.path.join((manifest.working_copy or "") + manifest.cwd, folder) for folder in own}
        return [os.path.join(folder, filled(self.settings.file or "")) for folder in (*folders, str(self._run.output))]

    def _printed_logs(self, last: bool) -> Iterator[Log]:
        for name in (member.name for member in self._run.manifest().members):
            if last:
                printed.search_log(self._run, name, self.settings.pattern)
            path = printed.values_file(self._run, name, self.settings.pattern)
            yield Log(str(path.relative_to(self._run.path)), path, f"printed/{name}")

    def _has_changed(self, log: Log, last: bool) -> Path | None:
        """Where to read it, if so. One that has long been still is checked less often: a script may leave thousands."""
        now = time.monotonic()
        before, changed, seen = self._seen.get(log.key, (None, now, 0))
        if not last and now - seen < min((now - changed) / 60, MAX_IDLE_PAUSE):
            return None
        is_own_file = log.path.exists() and (log.is_certain or not self._is_revisit)
        path = log.link if log.link and log.link.exists() and not is_own_file else log.path
        status = path.stat()
        state = status.st_ino, status.st_size, status.st_mtime_ns, log.is_named
        self._seen[log.key] = state, changed if state == before else now, now
        if (
            log.link
            and path != log.link
            and not self._is_revisit
            and not (log.link.exists() and log.link.samefile(path))
        ):
            with suppress(OSError):
                log.link.unlink(missing_ok=True)
                os.link(path, log.link)
        return path if (last or state != before) and path.is_file() else None

    def _read_log(self, log: Log, last: bool) -> Iterator[None]:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            source = self.index.sources.get(log.key)
            if (source and source.shared_with) or not (path := self._has_changed(log, last)):
                return
            may_be_shared = log.is_outside and not is_event_file(path) and not self._is_revisit
            if may_be_shared and (other := self.logs.other_writer(log, path.stat().st_ino)):
                self._ingest.forget(source or Source())
                self.index.sources[log.key], self._has_news = Source(shared_with=other), True
                return
            outcome = self._run.outcome.read() if last else None
            # A program that was stopped or has crashed may have left half a number on its last line.
            is_whole = last and (outcome is None or outcome.state == "finished")
            with path.open("rb") as file:
                try:
                    for _ in self._ingest.read(log, file, is_whole, self._is_revisit):
                        self._has_news = True
                        yield
                except (csv.Error, UnicodeError) as error:  # which must not keep the other logs from being read
                    self.index.sources.setdefault(log.key, Source()).problem = f"it is no table: {error}"

    def _choose_return(self) -> Curves:
        named = {log.label for log in self.logs.found.values() if log.is_named}
        for series in self.index.series:
            series.is_named = bool(self.settings.file) and (series.file in named or (series.is_named and not named))
        curves = Curves(self._store)
        names = [name for name, own in curves.series.items() if own[0].is_named or not self.settings.file]
        if self.settings.pattern:
            tag: str | None = self._ingest.printed_tag
        elif self.settings.tag:
            tag = tags.find(self.settings.tag, curves.series) or self.settings.tag
        else:
            tag = tags.return_tag([name for name in names if not name.startswith(printed.TAG)])
        logged_as = curves.series[tag][0].tag if tag in curves.series else tag
        self.index.return_tag, self.index.window = tag, self.settings.window or tags.default_window(logged_as or "")
        return curves

    def _publish(self) -> None:
        curves = self._choose_return()
        self._store.commit()
        tag, everything = self.index.return_tag, [series for own in curves.series.values() for series in own]
        if tag not in curves.series and any(series.tag == tag for series in everything):
            tag = None  # it is logged several times over, so the run advances though it has no return
        # Supervisors take a write of the progress as a sign of life, so other scalars alone must not cause one.
        shown = tag, len(curves.series), sum(one.count for one in (curves.series.get(tag, []) if tag else everything))
        if shown == self._shown or not self.index.series:
            return
        self._shown, self._summary_is_stale = shown, True
        latest = curves.arrangement().latest
        progress = curves.row_at(latest, reach(latest), self.index.window)
        if progress is None:
            step = 0 if tag else max((series.last_step for series in everything), default=0)
            progress = Progress(step, (self._run.progress.read() or Progress()).seconds)
        self._run.progress.write(replace(progress, scalars=dict(list(curves.latest().items())[:MAX_SHOWN_SCALARS])))

    def _write_summary(self) -> Iterator[None]:
        rows, spent, since = [], 0.0, time.process_time()
        for row in Curves(self._store).sampled_rows(RETURN, SUMMARY_ROWS):
            rows.append(row)
            spent += time.process_time() - since
            yield
            since = time.process_time()
        metrics.write_all(self._run, rows)
        self._summary_is_stale, self._next_summary = False, time.monotonic() + spent / SUMMARY_CPU_SHARE

    def read(self, records: Records, last: bool) -> Iterator[None]:
        supervisors = [record.supervisor.pid for record in records.values() if record and record.supervisor.is_alive()]
        yield from self.logs.refresh(supervisors, last)
        if file := self.settings.file:
            outcome = self._run.outcome.read() if self._is_revisit else None
            is_certain = self._is_revisit and os.path.isabs(file) and not glob.has_magic(file)
            self.logs.named(self._named_files(), last, outcome.time + 2 if outcome else math.inf, is_certain)
        for log in [*self._printed_logs(last), *self.logs.found.values()]:
            yield from self._read_log(log, last)
            yield
        if self._has_news or (last and (self.settings.pattern or self.index.sources)):
            self._publish()
            self._has_news = False
        if self._summary_is_stale and (last or time.monotonic() >= self._next_summary):
            yield from self._write_summary()


def read_again(run: RunDir) -> None:
    """For a run that has ended, and whose `metrics` settings have changed since."""
    for _ in _Reader(run, is_revisit=True).read({}, last=True):
        pass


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
        with suppress(Exception):
            if type(error).__name__ not in self._reported:
                self._reported.add(type(error).__name__)
                traceback.print_exception(error)
            store = Store(self._run, for_writing=True)
            store.index.problem = f"reading the script's scalars failed: {type(error).__name__}: {error}"
            store.commit()

    def _open(self) -> _Reader:
        self._reader = self._reader or _Reader(self._run)
        return self._reader

    def one_pass(self, last: bool) -> Iterator[None]:
        """Reads what is new in every log. Yields wherever it can be paused."""
        if self._reader and self._reader.settings != stored_settings(self._run):  # `rlaunch curves` has changed them
            self._reader = None
        return self._open().read(self._records, last)

    def update(self, records: Records) -> None:
        """Works for at most about SLICE_SECONDS, and goes on from there at the next call."""
        self._records, now = records, time.monotonic()
        try:
            ends = (one.ended if one.request else one.error_time for one in records.values() if one)
            if restarts := list(filter(None, ends)):
                self._open().note_restarts(restarts)
            if self._pass is None and now >= self._next_pass:
                self._pass = self.one_pass(last=False)
                self._next_pass = now + PASS_SECONDS + PASS_SECONDS_PER_SERIES * len(self._open().index.series)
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
                for _ in self.one_pass(last=True):
                    pass
                self._open().logs.close()
                return
            except Exception as error:
                self._recover(error)
