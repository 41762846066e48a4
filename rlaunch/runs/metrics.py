"""A run's learning curve: one `Progress` per line, in order of steps."""

from collections.abc import Iterable, Iterator

import msgspec

from rlaunch.runs.files import replacing
from rlaunch.runs.progress import StoredProgress, storable
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

CURVE_POINTS = 400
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


def return_curve(run: RunDir) -> list[tuple[int, float]]:
    """Steps and mean returns up to the newest, in a time that does not grow with the run. A return may be NaN."""
    rows, latest = read_sample(run, CURVE_POINTS), run.progress.read()
    if latest and (not rows or latest.step > rows[-1].step):
        rows.append(latest)
    return [(row.step, row.mean_return) for row in rows if row.mean_return is not None]


def write_all(run: RunDir, rows: list[Progress]) -> None:
    with replacing(run.metrics) as file:
        file.write(msgspec.json.Encoder().encode_lines(map(storable, rows)))
