"""metrics.jsonl, a summary of the run's curves for other programs: one `Progress` per line, in order of steps."""

from collections.abc import Iterable, Iterator

import msgspec

from rlaunch.runs.files import replacing
from rlaunch.runs.progress import StoredProgress, storable
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

_decoder = msgspec.json.Decoder(StoredProgress)


def _parse(lines: Iterable[bytes]) -> Iterator[Progress]:
    for line in lines:
        try:
            yield _decoder.decode(line).restored()
        except (msgspec.DecodeError, msgspec.ValidationError):
            continue  # a line that is being written, or that a crash cut short


def append(run: RunDir, rows: Iterable[Progress]) -> None:
    with run.metrics.open("ab") as file:
        file.writelines(msgspec.json.encode(storable(row)) + b"\n" for row in rows)


def read_all(run: RunDir) -> list[Progress]:
    return list(_parse(run.metrics.read_bytes().splitlines())) if run.metrics.exists() else []


def write_all(run: RunDir, rows: list[Progress]) -> None:
    with replacing(run.metrics) as file:
        file.write(msgspec.json.Encoder().encode_lines(map(storable, rows)))
