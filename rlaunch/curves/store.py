"""Every scalar that a script has logged, in `scalars/`: an index, and a file of points for each series."""

import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.runs.files import Record
from rlaunch.runs.rundir import RunDir

SCALARS_FORMAT = 1
POINT = struct.Struct("<qdd")
Point = tuple[int, float, float]  # step, seconds of training, value


class Series(Struct):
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


class Source(Struct):
    """An event file, and how far it has been read."""

    offset: int = 0
    head: str = ""
    opened: float | None = None
    series: dict[str, int] = {}  # by tag, the one that its next value joins


class LogPlace(Struct):
    """How far a log has been searched. Its first bytes identify it after a rotation."""

    head: str = ""
    offset: int = 0


class Index(Struct):
    format: int = SCALARS_FORMAT
    return_tag: str | None = None
    window: int = 1
    series: list[Series] = []
    sources: dict[str, Source] = {}  # by path in the run directory, which only the keeper opens
    restarts: list[float] = []  # the times between a script's end and its next start
    patterns: list[str] = []  # each `metrics.pattern` that the run has had
    logs: dict[str, LogPlace] = {}
    problem: str | None = None

    def by_tag(self) -> dict[str, list[Series]]:
        tags: dict[str, list[Series]] = {}
        for series in self.series:
            tags.setdefault(series.tag, []).append(series)
        return tags


class Store:
    """A series has as many points as the index says, so a keeper that dies between two writes repeats none."""

    def __init__(self, run: RunDir) -> None:
        self.folder = run.path / "scalars"
        self.index = Record(self.folder / "index.json", Index)

    def read_index(self) -> Index | None:
        index = self.index.read()
        if index and index.format > SCALARS_FORMAT:
            raise RunError(f"{self.index.path} has format {index.format}. Upgrade rlaunch to open it.")
        return index

    def write_index(self, index: Index) -> None:
        self.folder.mkdir(exist_ok=True)
        self.index.write(index)

    def path(self, series: Series) -> Path:
        return self.folder / f"{series.number}.points"

    def append(self, series: Series, points: Sequence[Point], last_time: float) -> None:
        if not points:
            return
        if not series.count:
            self.folder.mkdir(exist_ok=True)
        with open(os.open(self.path(series), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(series.count * POINT.size)
            file.write(b"".join([POINT.pack(*point) for point in points]))
        steps, _, values = zip(*points, strict=True)
        series.count, series.last_time = series.count + len(points), last_time
        series.first_step, series.last_step = min(series.first_step, *steps), max(series.last_step, *steps)
        series.latest = values[-1] if math.isfinite(values[-1]) else None
        if not math.isfinite(sum(values)):
            wrong = [step for step, _, value in points if not math.isfinite(value)]
            series.non_finite += len(wrong)
            if wrong and series.first_non_finite_step is None:
                series.first_non_finite_step = wrong[0]
