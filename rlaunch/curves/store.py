"""Every number that a run has logged, in `scalars/`: an index, and a file of points for each series.

A built-in agent adds its own. A script's are added by the keeper, which reads its logs.
"""

import json
import math
import os
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.curves.tags import RETURN, default_window
from rlaunch.runs import metrics, migrations
from rlaunch.runs.files import Record, replacing
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

FORMAT = 2
POINT = struct.Struct("<qdd")
Point = tuple[int, float, float]  # step, seconds of training, value
# Where a script logs one tag in several formats, the first of these counts.
Kind = Literal["events", "wandb", "csv", "json", "printed"]
# The tags under which an agent's counters are kept, by their field of `Progress`.
COUNTERS = {name: f"progress/{name}" for name in ("episodes", "updates", "steps_per_second")}


class Series(Struct, omit_defaults=True):
    """One writer's values of one tag, for as long as its steps do not start again. Times are wall times."""

    number: int
    tag: str
    opened: float
    last_time: float
    first_step: int
    last_step: int
    count: int = 0
    latest: float | None = None  # None if it is not finite
    non_finite: int = 0
    first_non_finite_step: int | None = None
    file: str = ""
    kind: Kind = "events"
    label: str = ""  # what set its rows apart from others in its file
    is_named: bool = False  # its file is one that `metrics.file` names


class Table(Struct, omit_defaults=True):
    """What is known of a log that is made of rows."""

    encoding: str | None = None
    separator: str = ","
    decimal_comma: bool | None = None
    header: list[str] = []
    first_row: dict[str, str] = {}
    columns: dict[str, int | None] = {}  # each numeric one, with its rank as a step
    trends: dict[str, tuple[int, int, float | None]] = {}  # rises, falls and last value, of those that may be the step
    noted: int = 0  # the offset up to which those two were learned
    step: str | None = None
    last_step: int = 0


class Source(Struct, omit_defaults=True):
    """A log, and how far it has been read."""

    offset: int = 0
    start: int = 0  # what comes before it is an earlier run's
    head: str = ""  # the first and the last bytes that were read, in hex, which show when it is written anew
    tail: str = ""
    opened: float | None = None
    read_time: float | None = None
    series: dict[str, int] = {}  # by tag, the one that its next value joins
    all_series: list[int] = []
    table: Table | None = None
    shared_with: str | None = None  # another run that wrote to it at the same time
    problem: str | None = None


class Index(Struct):
    format: int = FORMAT
    return_tag: str | None = None
    window: int = 1  # how many of the return's values make its mean
    holds_means: bool = False  # as an agent's do, so that no curve is averaged again
    series: list[Series] = []
    unused: list[int] = []  # the numbers of series that were dropped
    sources: dict[str, Source] = {}  # by path, which is relative inside the run's directory
    restarts: list[float] = []  # the times between a script's end and its next start
    patterns: list[str] = []  # each `metrics.pattern` that the run has had
    problem: str | None = None


class Store:
    """Points are held in memory until `commit`. A series has as many as the index says, so that a writer that dies
    between two commits repeats none."""

    def __init__(self, run: RunDir, for_writing: bool = False) -> None:
        self.folder = run.scalars
        self._record = Record(self.folder / "index.json", Index, upgrade=migrations.curve_index)
        self._unwritten: dict[int, bytearray] = defaultdict(bytearray)
        self._dropped: list[Series] = []
        stored = self._record.read()
        if stored and stored.format > FORMAT:
            raise RunError(f"{self._record.path} has format {stored.format}. Upgrade rlaunch to open it.")
        self.index = stored or Index()
        if stored is None and run.metrics.exists():
            self._load_summary(run, for_writing)

    def _load_summary(self, run: RunDir, for_writing: bool) -> None:
        manifest, rows = run.manifest(), msgspec.to_builtins(metrics.read_all(run))
        index, points = migrations.curves_without_store(run.path, msgspec.to_builtins(manifest), rows, for_writing)
        self.index, began = msgspec.convert(index, Index), manifest.launches[0].time
        # If the index was lost in a power cut, a script's rows are means too.
        self.index.holds_means |= self.folder.exists() and not for_writing
        self.index.window = 1 if self.index.holds_means else default_window(self.index.return_tag or "")
        for tag, own in points.items():
            steps, seconds, values = zip(*own, strict=True)
            self.append(self.begin(tag, steps[0], began), steps, seconds, values, began + seconds[-1])

    def path(self, series: Series) -> Path:
        return self.folder / f"{series.number}.points"

    def _written(self, series: Series) -> int:
        return series.count - len(self._unwritten.get(series.number, b"")) // POINT.size

    def read(self, series: Series, start: int = 0, end: int | None = None) -> bytes:
        """The points from `start` up to `end`, packed."""
        end, written, data = series.count if end is None else end, self._written(series), b""
        if (size := (min(end, written) - start) * POINT.size) > 0:
            path = self.path(series)
            if not path.is_file() or path.stat().st_size < written * POINT.size:
                raise RunError(f"{path} is missing or cut short. Restore it from a copy.")
            with path.open("rb") as file:
                file.seek(start * POINT.size)
                data = file.read(size)
        unwritten = self._unwritten.get(series.number, b"")
        return data + unwritten[max(start - written, 0) * POINT.size : max(end - written, 0) * POINT.size]

    def points(self, series: Series, start: int = 0, end: int | None = None) -> list[Point]:
        return list(POINT.iter_unpack(self.read(series, start, end)))

    def count_up_to(self, series: Series, step: int) -> int:
        if step >= series.last_step:
            return series.count
        if self._written(series) < series.count:
            return bisect_right(range(series.count), step, key=lambda at: self.points(series, at, at + 1)[0][0])
        self.read(series, 0, 1)  # which says so if the file is damaged
        with self.path(series).open("rb", buffering=0) as file:
            descriptor, size = file.fileno(), POINT.size
            return bisect_right(
                range(series.count), step, key=lambda at: POINT.unpack(os.pread(descriptor, size, at * size))[0]
            )

    def begin(self, tag: str, step: int, opened: float) -> Series:
        number = self.index.unused.pop() if self.index.unused else len(self.index.series)
        self.index.series[number : number + 1] = [Series(number, tag, opened, opened, step, step)]
        return self.index.series[number]

    def append(
        self, series: Series, steps: Sequence[int], seconds: Sequence[float], values: Sequence[float], last_time: float
    ) -> None:
        if not steps:
            return
        self._unwritten[series.number] += b"".join(map(POINT.pack, steps, seconds, values))
        series.count, series.last_time = series.count + len(steps), last_time
        series.first_step, series.last_step = min(series.first_step, min(steps)), max(series.last_step, max(steps))
        series.latest = values[-1] if math.isfinite(values[-1]) else None
        if not math.isfinite(sum(values)):
            wrong = [step for step, value in zip(steps, values, strict=True) if not math.isfinite(value)]
            series.non_finite += len(wrong)
            if wrong and series.first_non_finite_step is None:
                series.first_non_finite_step = wrong[0]

    def drop(self, series: Series) -> None:
        series.count = 0
        self._unwritten.pop(series.number, None)
        self._dropped.append(series)

    def cut(self, series: Series, step: int) -> None:
        """Forget the points after `step`."""
        if series.last_step <= step:
            return
        kept = self.points(series, 0, self.count_up_to(series, step))
        self.drop(series)
        if kept:
            steps, seconds, values = zip(*kept, strict=True)
            self.append(self.begin(series.tag, steps[0], series.opened), steps, seconds, values, series.last_time)

    def flush(self, allowed: int = 0) -> None:
        """Frees the memory of the new points, if it is over `allowed` bytes. Readers see them after `commit`."""
        if allowed and sum(map(len, self._unwritten.values())) <= allowed:
            return
        self.folder.mkdir(exist_ok=True)
        for number in list(self._unwritten):
            series = self.index.series[number]
            with open(os.open(self.path(series), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(self._written(series) * POINT.size)
                file.write(self._unwritten[number])
            del self._unwritten[number]

    def commit(self) -> None:
        self.flush()
        with replacing(self._record.path) as file:  # unindented, which is several times as fast
            file.write(json.dumps(msgspec.to_builtins(self.index)).encode())
        while self._dropped:
            self.path(series := self._dropped.pop()).unlink(missing_ok=True)
            self.index.unused.append(series.number)


class CurveWriter:
    """For a built-in agent that trains on from `step`. What was logged after that step is forgotten."""

    def __init__(self, run: RunDir, step: int) -> None:
        self._run, self._store = run, Store(run, for_writing=True)
        index = self._store.index
        index.return_tag, index.holds_means = RETURN, True
        for series in [one for one in index.series if one.count]:
            self._store.cut(series, step)
        self._series = {series.tag: series for series in index.series if series.count}
        self._store.commit()
        metrics.write_all(run, [row for row in metrics.read_all(run) if row.step <= step])

    def add(self, row: Progress) -> None:
        values = row.scalars | {tag: getattr(row, name) for name, tag in COUNTERS.items()}
        for tag, value in (values | ({} if row.mean_return is None else {RETURN: row.mean_return})).items():
            if tag not in self._series:
                self._series[tag] = self._store.begin(tag, row.step, 0)
            self._store.append(self._series[tag], [row.step], [row.seconds], [value], 0)
        self._store.commit()
        metrics.append(self._run, [row])
