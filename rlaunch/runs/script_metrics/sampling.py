"""A few points of a tag, for a small picture, in a time that does not grow with the run."""

import math
import os
from contextlib import suppress

from rlaunch.runs.script_metrics.arrangement import arrange
from rlaunch.runs.script_metrics.store import POINT, Index, Store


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
