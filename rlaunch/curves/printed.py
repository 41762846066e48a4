"""`metrics.pattern`: returns that a script only prints become events, like those of any other script."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlaunch.curves.events import event_record
from rlaunch.curves.store import Index, LogPlace
from rlaunch.runs.logs import older_part, plain
from rlaunch.runs.rundir import RunDir

PIECE_BYTES = 32 * 1024
HEAD_BYTES = 256
MAX_LINE_CHARACTERS = 2000
# Lines that are read together share one time. A restart among them moves it on by this much.
TICK = 1e-4
_SUPERVISOR_LINE = re.compile(r"\[rlaunch [-\d]+ [:\d]+\] ")


def _number(text: str) -> float:
    """Thousands may be set apart, as in 12,500."""
    return float(re.sub(r",(?=\d{3}(?!\d))", "", text.strip().rstrip(",;.")))


def _write_events(path: Path, tag: str, values: list[tuple[int, float]], now: float) -> None:
    records = [] if path.exists() else [event_record(wall_time=now - TICK / 4, file_version="brain.Event:2")]
    for step, value in values:
        records.append(event_record(wall_time=now, step=step, summary={"value": [{"tag": tag, "simple_value": value}]}))
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.writelines(records)


class PrintedReturns:
    """A pattern other than the last one gets a tag of its own, and reads the logs again from their start."""

    def __init__(self, run: RunDir, pattern: str, index: Index) -> None:
        self._run, self._pattern, self._index = run, re.compile(pattern), index
        if index.patterns[-1:] != [pattern]:
            index.patterns, index.logs = [*index.patterns, pattern], {}
        self.tag = "printed/return" if len(index.patterns) == 1 else f"printed/return-{len(index.patterns)}"
        self._files: dict[str, Path] = {}

    @staticmethod
    def _pieces(log: Path, place: LogPlace, to_the_end: bool) -> Iterator[bytes]:
        """Whole lines, across the log's rotation."""
        reached = False
        for path in (older_part(log), log):
            with suppress(FileNotFoundError), path.open("rb") as file:
                head = file.read(HEAD_BYTES).hex()
                if reached or not head.startswith(place.head) or file.seek(0, 2) < place.offset:
                    if not reached and path != log:
                        continue
                    place.offset = 0
                reached, place.head = True, head
                while file.seek(place.offset) >= 0 and (piece := file.read(PIECE_BYTES)):
                    end = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
                    if not end and len(piece) < PIECE_BYTES and not to_the_end and path == log:
                        break
                    place.offset += end or len(piece)
                    yield piece[: end or None]

    def _matches(self, line: str) -> Iterator[tuple[int, float]]:
        for match in self._pattern.finditer(line[:MAX_LINE_CHARACTERS]):
            with suppress(ValueError, OverflowError, AttributeError):
                if abs(step := int(_number(match["step"]))) < 2**62:
                    yield step, _number(match["value"])

    def _write(self, name: str, values: list[tuple[int, float]], now: float) -> Path | None:
        if not values:
            return None
        path = self._files.setdefault(name, self._run.events / "printed" / name / f"events.out.tfevents.{now:.6f}")
        _write_events(path, self.tag, values, now)
        values.clear()
        return path

    def refresh(self, to_the_end: bool) -> Iterator[Path | None]:
        """Reads the processes' logs. Yields each event file that grew, and None where it can be paused."""
        start = time.time()
        for name in (member.name for member in self._run.manifest().members):
            now, values = start, list[tuple[int, float]]()
            for piece in self._pieces(self._run.log(name), self._index.logs.setdefault(name, LogPlace()), to_the_end):
                for line in plain(piece.replace(b"\r", b"\n")).split("\n"):
                    if not _SUPERVISOR_LINE.match(line):
                        values.extend(self._matches(line))
                        continue
                    yield self._write(name, values, now)  # the program has ended
                    if self._files.pop(name, None):
                        self._index.restarts.append(now + TICK / 2)
                        now += TICK
                yield self._write(name, values, now)
