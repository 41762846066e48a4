"""A curve's mean at chosen steps, and a few points of a tag, in time and memory that do not grow with the run."""

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter

from rlaunch.curves.arrangement import Part, arrange, reach
from rlaunch.curves.store import POINT, Index, Point, Store
from rlaunch.runs.records import Progress

MAX_WHOLE_POINTS = 2000
SAMPLES = 500
# Read beyond the window, for the speed and for a writer whose steps are a little out of order.
EXTRA_POINTS = 50


def _last_of_part(store: Store, part: Part, step: int, count: int) -> tuple[int, list[Point]]:
    with store.path(part.series).open("rb", buffering=0) as file:
        descriptor, end, own_step = file.fileno(), part.series.count, min(step, part.limit) - part.shift

        def step_at(position: int) -> int:
            return POINT.unpack(os.pread(descriptor, POINT.size, position * POINT.size))[0]

        if own_step < part.series.last_step:
            end = bisect_right(range(end), own_step, key=step_at)
        start = max(end - count, 0)
        points = POINT.iter_unpack(os.pread(descriptor, (end - start) * POINT.size, start * POINT.size))
    return end, [(at + part.shift, seconds, value) for at, seconds, value in points if at <= own_step]


def last_points(store: Store, parts: Sequence[Part], step: int, count: int) -> tuple[int, list[Point]]:
    """How many points there are up to `step`, and the last `count` of them in order of steps."""
    total, points = 0, list[Point]()
    for part in reversed(parts):
        if part.first_step > step:
            continue
        if len(points) == count and part.last_step < points[0][0] and part.last_step < part.limit:
            total += part.series.count
            continue
        number, last = _last_of_part(store, part, step, count)
        total, points = total + number, sorted(last + points, key=itemgetter(0))[-count:]
    return total, points


def _row(total: int, points: Sequence[Point], window: int) -> Progress:
    (first_step, first_seconds, _), (step, seconds, _) = points[0], points[-1]
    speed = (step - first_step) / (seconds - first_seconds) if seconds > first_seconds else 0
    values = [value for _, _, value in points[-window:]]
    episodes = total if window > 1 else 0  # a mean does not say how many episodes it covers
    return Progress(step, round(seconds, 3), round(speed, 1), episodes, sum(values) / len(values))


def row_at(store: Store, parts: Sequence[Part], step: int, window: int) -> Progress | None:
    total, points = last_points(store, parts, step, window + EXTRA_POINTS)
    return _row(total, points, window) if points else None


def sample(store: Store, parts: Sequence[Part], window: int) -> Iterator[Progress]:
    """A row for every point of a short curve, and evenly spaced rows of a long one."""
    last = reach(parts)
    if sum(part.series.count for part in parts) <= MAX_WHOLE_POINTS:
        _, points = last_points(store, parts, last, MAX_WHOLE_POINTS)
        for end in range(1, len(points) + 1):
            yield _row(end, points[max(end - window - EXTRA_POINTS, 0) : end], window)
        return
    first, previous = min(part.first_step for part in parts), None
    for number in range(SAMPLES + 1):
        row = row_at(store, parts, first + (last - first) * number // SAMPLES, window)
        if row and row.step != previous:
            previous = row.step
            yield row


def sample_tag(store: Store, index: Index, tag: str, count: int) -> list[tuple[int, float]]:
    """About `count` steps and values, spread evenly over the series that lead to the newest value."""
    parts = arrange(index.by_tag().get(tag, []), index.restarts).latest
    stride = max(math.ceil(sum(part.series.count for part in parts) / count), 1)
    points = []
    for part in parts:
        with suppress(OSError), store.path(part.series).open("rb", buffering=0) as file:
            for position in range(part.series.count - 1, -1, -stride):
                if len(data := os.pread(file.fileno(), POINT.size, position * POINT.size)) == POINT.size:
                    step, _, value = POINT.unpack(data)
                    points += [(step + part.shift, value)] if step + part.shift <= part.limit else []
    return sorted(points)
