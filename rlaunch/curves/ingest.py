"""Moves scalars from a run's event files into its store."""

import os
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rlaunch.curves.events import HEAD_BYTES, Logged, read_piece
from rlaunch.curves.store import Index, Point, Series, Source, Store
from rlaunch.curves.tags import USUAL_RETURN_TAGS
from rlaunch.runs import metrics
from rlaunch.runs.rundir import RunDir

MAX_SERIES = 10_000
# Within one file, a series of this many points starts again when a step falls into the first tenth of its span.
MIN_POINTS_OF_A_PHASE = 10
MAX_IDLE_PAUSE = 10.0


class Ingest:
    def __init__(self, run: RunDir, index: Index, named_tag: str | None) -> None:
        self._run, self._store, self._index = run, Store(run), index
        self._launches = run.manifest().launches
        self._launch_times = [launch.time for launch in self._launches]
        self._favoured = {named_tag, *USUAL_RETURN_TAGS}
        self._quiet: dict[Path, tuple[float, float]] = {}  # when each file last grew, and was last looked at

    def _origin(self, wall_time: float) -> float:
        launch = self._launches[max(bisect_right(self._launch_times, wall_time) - 1, 0)]
        return launch.time - launch.first_seconds

    def _begin(self, source: Source, tag: str, step: int, opened: float) -> Series:
        series = Series(len(self._index.series), tag, opened, opened, step, step)
        self._index.series.append(series)
        source.series[tag] = series.number
        return series

    def _add(self, source: Source, tag: str, logged: Sequence[Logged]) -> None:
        if tag in source.series:
            series = self._index.series[source.series[tag]]
        elif len(self._index.series) < MAX_SERIES or tag in self._favoured:
            series = self._begin(source, tag, logged[0][0], source.opened or logged[0][1])
        else:
            self._index.problem = f"the script logs over {MAX_SERIES:,} series, and later ones are left out"
            return
        points: list[Point] = []
        origin, front, last_time = self._origin(logged[0][1]), series.last_step, series.last_time
        for step, wall_time, value in logged:
            if step >= front:
                front = step
            elif series.count + len(points) >= MIN_POINTS_OF_A_PHASE and (
                10 * (step - series.first_step) < front - series.first_step
            ):
                self._store.append(series, points, last_time)
                series, points = self._begin(source, tag, step, wall_time), []
                origin, front = self._origin(wall_time), step
            last_time = wall_time
            points.append((step, wall_time - origin if wall_time > origin else 0.0, value))
        self._store.append(series, points, last_time)

    def _is_due(self, path: Path) -> bool:
        """A file that has long been still is looked at less often, since a script may leave thousands."""
        now = time.monotonic()
        grew, looked = self._quiet.get(path, (now, 0))
        if is_due := now - looked >= min((now - grew) / 60, MAX_IDLE_PAUSE):
            self._quiet[path] = grew, now
        return is_due

    def read(self, path: Path, thorough: bool) -> Iterator[bool]:
        """Takes in what the file has gained. Yields after each piece, with whether there was one."""
        if not self._is_due(path) and not thorough:
            return
        key = str(path.relative_to(self._run.path))
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            source, size = self._index.sources.get(key, Source()), path.stat().st_size
            if size == source.offset or size < HEAD_BYTES:
                yield False
                return
            with path.open("rb") as file:
                head = file.read(HEAD_BYTES).hex()
                if size < source.offset or not head.startswith(source.head):  # it was written anew
                    source = Source()
                source.head, self._index.sources[key] = head, source
                while (piece := read_piece(file, source.offset, size)).end > source.offset:
                    source.opened = source.opened or piece.first_time
                    source.offset = piece.end
                    for tag, logged in piece.scalars.items():
                        self._add(source, tag, logged)
                    self._quiet[path] = (time.monotonic(),) * 2
                    yield True

    def take_over_old_curve(self) -> None:
        """A run from before the store has its returns in metrics.jsonl. That counts if their events are gone."""
        offsets, tag = self._run.event_offsets.read() or {}, self._run.manifest().return_tag
        if tag and not all(os.path.exists(self._run.path / key) for key in offsets):
            origin = self._launches[0].time
            rows = [row for row in metrics.read_all(self._run) if row.mean_return is not None]
            if rows:
                series = self._begin(Source(), tag, rows[0].step, origin)
                points = [(row.step, row.seconds, row.mean_return or 0.0) for row in rows]
                self._store.append(series, points, origin + rows[-1].seconds)
                self._index.sources = {key: Source(offset) for key, offset in offsets.items()}
