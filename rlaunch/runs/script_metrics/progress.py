"""Progress for users' own scripts, from the TensorBoard events that they write under the run's directory."""

import math
import struct
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from msgspec.structs import replace
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

# A TFRecord is its length and a checksum, then its data and a checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_TENSOR_FORMATS = {1: "<f", 2: "<d"}
MAX_BYTES_PER_UPDATE = 4 * 1024 * 1024  # the keeper must not be held up


def _scalar(value: Summary.Value) -> float | None:
    """PyTorch writes a simple value, and TensorFlow 2 a tensor."""
    if value.HasField("simple_value"):
        return value.simple_value
    tensor = value.tensor
    if numbers := (tensor.float_val or tensor.double_val):
        return numbers[0]
    layout = _TENSOR_FORMATS.get(tensor.dtype)
    if layout and len(tensor.tensor_content) == struct.calcsize(layout):
        return struct.unpack(layout, tensor.tensor_content)[0]
    return None


class ScriptProgress:
    def __init__(self, run: RunDir, tag: str) -> None:
        self._run, self._tag = run, tag
        self._offsets: dict[str, int] = defaultdict(int, run.event_offsets.read() or {})
        self._sources: set[Path] = set()
        self._latest = run.progress.read() or Progress()
        launch = run.manifest().launches[-1]
        self._origin = launch.time - launch.first_seconds
        self._recent: deque[Progress] = deque([self._latest], maxlen=10)

    def _new_events(self, path: Path) -> Iterator[Event]:
        key = str(path.relative_to(self._run.path))
        limit, size = self._offsets[key] + MAX_BYTES_PER_UPDATE, path.stat().st_size
        with path.open("rb") as file:
            while self._offsets[key] < limit and self._offsets[key] + _HEADER.size <= size:
                file.seek(self._offsets[key])
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                end = file.tell() + length + _FOOTER_BYTES
                if end > size:
                    return
                self._offsets[key] = end
                try:
                    yield Event.FromString(file.read(length))
                except DecodeError:
                    continue

    def update(self) -> bool:
        """Take in new events. Whether there were any."""
        events: list[tuple[Event, Path]] = []
        for path in self._run.path.rglob("*tfevents*"):
            with suppress(OSError):
                events.extend((event, path) for event in self._new_events(path))
        rows: list[Progress] = []
        scalars = dict(self._latest.scalars)
        for event, path in sorted(events, key=lambda pair: pair[0].wall_time):
            for value in event.summary.value:
                number = _scalar(value)
                if number is None or not math.isfinite(number):
                    continue
                scalars[value.tag] = number
                if value.tag != self._tag:
                    continue
                if path not in self._sources and event.step <= self._recent[-1].step:
                    rows = self._rewind(rows, event.step)
                self._sources.add(path)
                if event.step >= self._recent[-1].step:  # of several writers, the one ahead leads
                    rows.append(self._advance(event, number))
        if events:
            metrics.append(self._run, rows)
            self._run.event_offsets.write(self._offsets)
        if rows or scalars.keys() != self._latest.scalars.keys():
            self._latest = replace(self._recent[-1], scalars=scalars)
            self._run.progress.write(self._latest)
        return bool(events)

    def _rewind(self, rows: list[Progress], step: int) -> list[Progress]:
        """A new file that begins at an earlier step is a restarted script. The curve must not fold back."""
        metrics.rewind(self._run, step - 1)
        self._recent = deque([replace(self._recent[-1], step=step)], maxlen=self._recent.maxlen)
        return [row for row in rows if row.step < step]

    def _advance(self, event: Event, mean_return: float) -> Progress:
        oldest, seconds = self._recent[0], max(event.wall_time - self._origin, 0)
        speed = (event.step - oldest.step) / (seconds - oldest.seconds) if seconds > oldest.seconds else 0
        self._recent.append(Progress(event.step, seconds, round(max(speed, 0), 1), 0, mean_return))
        return self._recent[-1]
