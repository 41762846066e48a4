"""How the series of one tag make one curve: side by side, one phase after another, or starting again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rlaunch.curves.store import Series

NO_LIMIT = 2**63 - 1
# Two attempts of the same length seldom end an episode at the same step.
NEARLY_AS_FAR = 0.98


@dataclass(frozen=True)
class Part:
    """A series, with `shift` added to its steps, up to and including the shifted step `limit`."""

    series: Series
    shift: int = 0
    limit: int = NO_LIMIT

    @property
    def first_step(self) -> int:
        return self.series.first_step + self.shift

    @property
    def last_step(self) -> int:
        return min(self.series.last_step + self.shift, self.limit)


@dataclass(frozen=True)
class Arrangement:
    """`latest` leads to the newest value. `curve` is the same, unless an attempt before a restart got further."""

    latest: list[Part]
    curve: list[Part]


def reach(parts: Sequence[Part]) -> int:
    return max((part.last_step for part in parts), default=0)


def _overlapping(series: Sequence[Series]) -> Iterator[list[Series]]:
    """In order of time, the sets of series that were being written at once."""
    together: list[Series] = []
    end = 0.0
    for one in sorted(series, key=lambda one: (one.opened, one.number)):
        if together and one.opened >= end:
            yield together
            together = []
        end = max(end, one.last_time) if together else one.last_time
        together.append(one)
    if together:
        yield together


def arrange(series: Sequence[Series], restarts: Sequence[float]) -> Arrangement:
    parts: list[Part] = []
    longest: list[Part] = []
    shift = 0
    # The span of the script's own steps since it last counted from the start, and when it last wrote.
    begin, front, last_time = 0, 0, 0.0
    for together in _overlapping(series):
        first, last = min(one.first_step for one in together), max(one.last_step for one in together)
        from_the_start = first - begin <= front - first
        if not parts:
            begin, front = first, last
        elif first > front:
            front = last
        elif any(last_time <= time <= together[0].opened for time in restarts):
            if reach(parts) >= NEARLY_AS_FAR * reach(longest):
                longest = parts
            if from_the_start:
                shift, begin = 0, first
            parts = [replace(p, limit=min(p.limit, first + shift - 1)) for p in parts if p.first_step < first + shift]
            front = last
        elif from_the_start and last > first:  # a value at a single step is no phase of training
            shift, begin, front = shift + front, first, last
        else:
            front = max(front, last)
        parts.extend(Part(one, shift) for one in together)
        last_time = max(one.last_time for one in together)
    return Arrangement(parts, parts if reach(parts) >= NEARLY_AS_FAR * reach(longest) else longest)
