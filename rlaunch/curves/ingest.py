"""Moves what a script's logs have gained into its store, a piece at a time."""

import math
import os
import re
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, compress
from operator import le
from typing import IO

from msgspec.structs import replace

from rlaunch.curves import binary_logs, printed, tags, text_logs
from rlaunch.curves.arrangement import FILE_CLOCK_TICK
from rlaunch.curves.discovery import HEAD_BYTES, Log, is_event_file
from rlaunch.curves.settings import ScriptMetricsSettings
from rlaunch.curves.store import Kind, Series, Source, Store, Table
from rlaunch.curves.text_logs import Column, Columns
from rlaunch.runs.rundir import RunDir

PIECE_BYTES = 128 * 1024
MAX_RECORD_BYTES = 16 * 1024 * 1024  # a larger one is a video, and is passed over
MAX_UNWRITTEN_BYTES = 512 * 1024
CHECKED_BYTES = 64
MAX_SERIES = 10_000
# Within one file, a series of this many points starts again when a step falls into the first tenth of its span.
MIN_POINTS_OF_A_PHASE = 10
_MONITOR_OF_ONE_ENV = re.compile(r"\d+\.monitor\.csv")


def _kind(log: Log, file: IO[bytes]) -> Kind:
    if is_event_file(log.path):
        return "events"
    if suffixed := {".wandb": "wandb", ".values": "printed", ".jsonl": "json", ".csv": "csv"}.get(log.path.suffix):
        return suffixed  # type: ignore[return-value]
    return "json" if _at(file, 0, CHECKED_BYTES).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \r\n").startswith(b"{") else "csv"


def _at(file: IO[bytes], offset: int, count: int) -> bytes:
    return os.pread(file.fileno(), max(count, 0), offset)


def _is_as_read(file: IO[bytes], size: int, source: Source) -> bool:
    head, tail = bytes.fromhex(source.head), bytes.fromhex(source.tail)
    has_head = _at(file, 0, len(head)) == head
    return size >= source.offset and has_head and _at(file, source.offset - len(tail), len(tail)) == tail


def _first_row(columns: Columns) -> dict[str, str]:
    return {name: repr(own[0]) for name, own in next(iter(columns.values()), {}).items() if own[0] is not None}


def _evenly(start: float, end: float, count: int) -> list[float]:
    gap = (end - start) / count
    return [start + gap * number for number in range(1, count)] + [end]


class Ingest:
    def __init__(self, run: RunDir, store: Store, settings: ScriptMetricsSettings) -> None:
        self._run, self._store, self._index, self._settings = run, store, store.index, settings
        self._launches = run.manifest().launches
        self._launch_times = [launch.time for launch in self._launches]
        if settings.pattern and settings.pattern not in self._index.patterns:
            self._index.patterns.append(settings.pattern)
        earlier = self._index.patterns.index(settings.pattern) if settings.pattern else 0
        self.printed_tag = f"{printed.TAG}-{earlier + 1}" if earlier else printed.TAG

    # Points

    def _origin(self, wall_time: float) -> float:
        launch = self._launches[max(bisect_right(self._launch_times, wall_time) - 1, 0)]
        return launch.time - launch.first_seconds

    def _begin(self, source: Source, like: Series, step: int, opened: float) -> Series:
        series = self._store.begin(like.tag, step, opened)
        series.file, series.kind, series.label = like.file, like.kind, like.label
        source.series[like.label + like.tag] = series.number
        source.all_series.append(series.number)
        return series

    def _append(self, series: Series, steps: Sequence[int], times: Sequence[float], values: Sequence[float]) -> None:
        if steps:
            origin = self._origin(times[0])
            seconds = [moment - origin if moment > origin else 0.0 for moment in times]
            self._store.append(series, steps, seconds, values, times[-1])

    def _add(
        self, source: Source, like: Series, steps: Sequence[int], times: Sequence[float], values: Sequence[float]
    ) -> None:
        """`like` says what the points are of. They begin a new series where their steps start again."""
        if like.tag.endswith(("episode_return_mean", "episode_reward_mean")) and like.tag not in source.series:
            # RLlib logs NaN until the first episode has ended.
            first = next((at for at, value in enumerate(values) if not math.isnan(value)), len(values))
            if not (steps := steps[first:]):
                return
            times, values = times[first:], values[first:]
        if like.label + like.tag in source.series:
            series = self._index.series[source.series[like.label + like.tag]]
        elif len(self._index.series) < MAX_SERIES or like.tag == self._settings.tag or tags.return_tag([like.tag]):
            series = self._begin(source, like, steps[0], min(source.opened or times[0], times[0]))
        else:
            self._index.problem = f"the script logs over {MAX_SERIES:,} series, and later ones are left out"
            return
        start, front = 0, series.last_step
        for at, step in enumerate(() if front <= steps[0] and all(map(le, steps, steps[1:])) else steps):
            if step >= front:
                front = step
                continue
            # Rows have no times of their own, so a restart shows only in their steps.
            restart = min((t for t in self._index.restarts if t > series.opened), default=None)
            is_restart = restart is not None and (like.kind in ("csv", "json") or restart <= times[at])
            is_long = series.count + at - start >= MIN_POINTS_OF_A_PHASE
            if is_restart or (is_long and 10 * (step - series.first_step) < front - series.first_step):
                self._append(series, steps[start:at], times[start:at], values[start:at])
                opened = max(times[at], series.last_time)
                if restart is not None and is_restart:
                    opened = max(opened, restart)
                    series.last_time = min(series.last_time, max(t for t in self._index.restarts if t <= opened))
                series, start, front = self._begin(source, like, step, opened), at, step
        self._append(series, steps[start:], times[start:], values[start:])

    def forget(self, source: Source) -> None:
        for number in source.all_series:
            self._store.drop(self._index.series[number])
        source.series, source.all_series = {}, []

    def _rewind(self, source: Source) -> None:
        self.forget(source)
        source.offset, source.tail, source.read_time = source.start, "", None
        if source.table:
            source.table.last_step, source.table.header = 0, []

    # Events

    def _read_events(self, log: Log, source: Source, data: bytes) -> int:
        size, first_time, scalars = binary_logs.read_events(data)
        source.opened = source.opened or first_time
        for tag, logged in scalars.items():
            self._add(source, Series(0, tag, 0, 0, 0, 0, file=log.label), *zip(*logged, strict=True))
        return size

    # Rows

    def _parse(
        self, log: Log, kind: Kind, data: bytes, offset: int, table: Table, is_whole: bool
    ) -> tuple[int, Columns]:
        if kind == "csv":
            return text_logs.read_csv(data, table, is_whole)
        if kind == "wandb":
            size, rows = binary_logs.read_wandb(data, offset)
        else:
            size, rows = text_logs.read_json_lines(data, table, is_whole)
        if kind == "printed":
            self._index.restarts += [row[printed.TIME] for row in rows if printed.RESTART in row]
            rows = [row for row in rows if printed.RESTART not in row]
            if any(printed.EARLIER in row for row in rows):  # they may have been taken under another pattern
                own = set(self._index.sources[log.key].all_series)
                others = (one for one in self._index.series if one.count and one.number not in own)
                held = {one.tag for one in others if one.kind == "printed" and one.file in ("", log.label)}
                held = held - {printed.TAG} | ({printed.TAG} if self.printed_tag in held else set())
                rows = [row for row in rows if printed.EARLIER not in row or held.isdisjoint(row)]
        return size, text_logs.columns_of(rows)

    def _monitor_columns(self, log: Log, columns: dict[str, Column], table: Table) -> dict[str, Column]:
        """Stable-Baselines3's Monitor logs each episode's length. The environments of a vector step together."""
        count = 1
        if _MONITOR_OF_ONE_ENV.fullmatch(log.path.name):
            with suppress(OSError):
                beside = (path for path in log.path.parent.iterdir() if _MONITOR_OF_ONE_ENV.fullmatch(path.name))
                count = max(sum(path.stat().st_mtime >= self._launch_times[-1] - 1 for path in beside), 1)
        steps = list(accumulate((count * (length or 0) for length in columns["l"]), initial=table.last_step))
        return {"total_steps": steps[1:]} | {f"monitor/{name}": column for name, column in columns.items()}

    def _add_columns(
        self, source: Source, like: Series, columns: dict[str, Column], table: Table, span: tuple[float, float]
    ) -> None:
        own_steps = columns.pop(printed.STEP, None)
        steps = text_logs.steps_of(columns, table) if table.step else None
        stamps = columns.get(printed.TIME) if like.kind in ("wandb", "printed") else None
        times = [t or span[1] for t in stamps] if stamps else _evenly(*span, len(next(iter(columns.values()))))
        for name, column in columns.items():
            at, tag = steps, name
            if own_steps and name == printed.TAG:
                at = text_logs.steps_of({"step": own_steps}, Table(step="step"))
                tag = self.printed_tag
            if at is None or name.startswith("_"):
                continue
            points: Sequence[Sequence[float | None]] = at, times, column
            if None in column:
                present = [value is not None for value in column]
                points = [list(compress(own, present)) for own in points]
            self._add(source, replace(like, tag=tag), *points)  # type: ignore[arg-type]
            if tag == self.printed_tag:
                self._show_in_tensorboard(like.file, tag, *points)  # type: ignore[arg-type]

    def _show_in_tensorboard(
        self, name: str, tag: str, steps: Sequence[int], times: Sequence[float], values: Sequence[float]
    ) -> None:
        path = self._run.events / name / f"events.out.tfevents.{self._launch_times[-1]:.0f}"
        records = [] if path.exists() else [binary_logs.event_record(wall_time=times[0], file_version="brain.Event:2")]
        for step, moment, value in zip(steps, times, values, strict=True):
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            records.append(binary_logs.event_record(wall_time=moment, step=step, summary=summary))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.writelines(records)

    def _has_new_step(self, log: Log, table: Table, source: Source) -> bool:
        is_wanted = log.is_named or tags.find(self._settings.tag or "", table.columns) is not None
        step, source.problem = text_logs.choose_step(table, self._settings.step, is_wanted)
        if log.path.suffix == ".values" and step == text_logs.ROW_NUMBER:
            step = None
        if step == table.step:
            return False
        table.step = step
        return True

    def _read_rows(
        self, log: Log, kind: Kind, source: Source, data: bytes, is_whole: bool, share: float, until: float
    ) -> int | None:
        """`data` is a `share` of what was written by the time `until`. None if the log must be read again."""
        table = source.table = source.table or Table()
        size, labelled = self._parse(log, kind, data, source.offset, table, is_whole)
        labelled = {label: columns for label, columns in labelled.items() if columns}
        table.first_row = table.first_row or _first_row(labelled)
        for label, columns in labelled.items():
            if kind == "csv" and columns.keys() >= {"r", "l", "t"}:
                labelled[label] = columns = self._monitor_columns(log, columns, table)
            if source.offset >= table.noted:
                text_logs.note_columns(columns, table)
        table.noted = max(table.noted, source.offset + size)
        if labelled and self._has_new_step(log, table, source) and source.offset > source.start:
            return None
        since = source.read_time or source.opened or until
        if source.read_time:
            since = max([since, *(moment for moment in self._index.restarts if moment <= until)])
        if size:
            source.read_time = since + max(until - since, 0) * min(share * size / len(data), 1)
            for label, columns in labelled.items():
                like = Series(0, "", 0, 0, 0, 0, file=log.label, kind=kind, label=label)
                self._add_columns(source, like, columns, table, (since, source.read_time))
        return size

    # Files

    def _after_rewrite(self, log: Log, kind: Kind, file: IO[bytes], old: Source, is_revisit: bool) -> Source | None:
        """A log that has its first row still is the same one with other columns. Any other is a new attempt."""
        if kind == "events" or old.table is None:
            return Source()
        first = _first_row(self._parse(log, kind, _at(file, 0, PIECE_BYTES), 0, Table(), is_revisit)[1])
        if not first:
            return None
        restarts = [moment for moment in self._index.restarts if moment >= (old.read_time or 0) - FILE_CLOCK_TICK]
        if is_revisit or (not restarts and old.table.first_row.items() <= first.items()):
            self.forget(old)
            return Source(opened=old.opened)
        return Source(opened=max([old.read_time or 0, *restarts]))

    def _source(self, log: Log, kind: Kind, file: IO[bytes], size: int, is_revisit: bool) -> Source | None:
        source = self._index.sources.get(log.key)
        if source is None:
            opened = None if kind in ("events", "wandb", "printed") else log.opened or self._launch_times[-1]
            start = log.start if kind in ("csv", "json") and log.start <= size else 0
            source = Source(start, start, opened=opened)
        elif not _is_as_read(file, size, source):
            if is_revisit and log.is_outside and not log.is_certain:
                return None  # a later run has written it
            source = self._after_rewrite(log, kind, file, source, is_revisit)
        elif source.table and source.table.columns and self._has_new_step(log, source.table, source):
            self._rewind(source)
        if source:
            self._index.sources[log.key] = source
        return source

    def read(self, log: Log, file: IO[bytes], is_whole: bool, is_revisit: bool) -> Iterator[None]:
        """Yields after each piece. `is_revisit` says that the run ended earlier, and others may have written since."""
        status, kind = os.fstat(file.fileno()), _kind(log, file)
        size, before = status.st_size, self._index.sources.get(log.key)
        if is_revisit and log.is_outside and not log.is_certain:
            size = min(size, before.offset if before else 0)
        if (source := self._source(log, kind, file, size, is_revisit)) is None:
            return
        now, count = time.time(), PIECE_BYTES
        # A file server's clock may be wrong.
        until = status.st_mtime if (source.read_time or source.opened or 0) - 1 <= status.st_mtime <= now else now
        until = max(until, source.opened or 0) + FILE_CLOCK_TICK
        while data := _at(file, source.offset, min(count, size - source.offset)):
            left = size - source.offset
            if kind == "csv" and source.offset and not (source.table and source.table.header):
                source.table = source.table or Table()
                text_logs.read_csv(_at(file, 0, PIECE_BYTES), source.table, False)
            if kind == "events":
                taken: int | None = self._read_events(log, source, data)
            else:
                taken = self._read_rows(
                    log, kind, source, data, is_whole and len(data) == left, len(data) / left, until
                )
            if taken is None:
                self._rewind(source)
                continue
            if (
                not taken
                and len(data) < left
                and count < MAX_RECORD_BYTES
                and (kind != "csv" or source.offset or data.count(b"\n") < 9)
            ):
                count = MAX_RECORD_BYTES
                continue
            if not taken and len(data) < left and count == MAX_RECORD_BYTES:
                taken = binary_logs.event_bytes(data) if kind == "events" else count
            if not taken or taken > left:
                return
            source.offset, count = source.offset + taken, PIECE_BYTES
            source.head = _at(file, 0, min(HEAD_BYTES if kind == "events" else CHECKED_BYTES, source.offset)).hex()
            source.tail = data[:taken][-CHECKED_BYTES:].hex() if taken <= len(data) else ""
            self._store.flush(MAX_UNWRITTEN_BYTES)
            yield
