"""A run's learning curve: one `Progress` per line, in order of steps."""

from collections.abc import Iterable, Iterator

import msgspec

from rlaunch.runs.files import replacing
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

_decoder = msgspec.json.Decoder(Progress)


def _parse(lines: Iterable[bytes]) -> Iterator[Progress]:
    for line in lines:
        try:
            yield _decoder.decode(line)
        except (msgspec.DecodeError, msgspec.ValidationError):
            continue  # a line that is being written, or that a crash cut short


def append(run: RunDir, rows: Iterable[Progress]) -> None:
    with run.metrics.open("ab") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def read_all(run: RunDir) -> list[Progress]:
    return list(_parse(run.metrics.read_bytes().splitlines())) if run.metrics.exists() else []


def read_sample(run: RunDir, count: int) -> list[Progress]:
    """About `count` rows spread evenly over the run, in a time that does not grow with it."""
    size = run.metrics.stat().st_size if run.metrics.exists() else 0
    if size <= count * 100:
        return read_all(run)
    lines: dict[int, bytes] = {}
    with run.metrics.open("rb", buffering=2048) as file:
        for index in range(count):
            file.seek(size * index // count)
            if index:
                file.readline()
            start = file.tell()
            lines[start] = file.readline()
    return list(_parse(lines.values()))


def rewind(run: RunDir, step: int) -> None:
    """Drop the rows after `step`, so that a curve continued from there does not fold back."""
    kept = [row for row in read_all(run) if row.step <= step]
    with replacing(run.metrics) as file:
        file.write(msgspec.json.Encoder().encode_lines(kept))
