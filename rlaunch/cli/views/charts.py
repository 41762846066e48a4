"""The dashboard's small pictures: bars, sparklines, and a curve that fills exactly the cells it is given."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean

from rich.text import Text

Points = Sequence[tuple[float, float]]
_BLOCKS = "▁▂▃▄▅▆"  # taller ones would touch the line above
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell's two columns, from the top


def short(value: float) -> str:
    """Three figures or so, in at most eight cells: 0.0123, 12.3, 1.23M."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size * 0.9995 <= abs(value) < 1e12:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.1e}"


def bar(share: float, width: int, style: str) -> Text:
    filled = round(width * min(max(share, 0), 1)) if math.isfinite(share) else 0
    return Text.assemble(("━" * filled, style), ("─" * (width - filled), "dim"))


def finite(points: Points) -> Points:
    return sorted((x, y) for x, y in points if math.isfinite(y))


def _resampled(points: Points, count: int) -> list[float]:
    """The mean of the points in each of `count` equal spans, or the line between its neighbours."""
    steps = [x for x, _ in points]
    if (span := (steps[-1] - steps[0]) / max(count - 1, 1)) == 0:
        return [points[-1][1]] * count
    values = []
    for middle in (steps[0] + span * index for index in range(count)):
        start, end = bisect_left(steps, middle - span / 2), bisect_right(steps, middle + span / 2)
        if start < end:
            values.append(fmean(y / 1e6 for _, y in points[start:end]) * 1e6)  # a diverged loss must not overflow
        else:
            (x0, y0), (x1, y1) = points[start - 1], points[start]
            values.append(y0 * (x1 - middle) / (x1 - x0) + y1 * (middle - x0) / (x1 - x0))
    return values


def _levels(values: list[float], low: float, high: float, count: int) -> list[int]:
    """Each value as one of `count` levels, from 0 at `low`."""
    shares = ((value - low) / (high - low) if high - low > 1e-9 * abs(high) else 0.5 for value in values)
    return [round(min(max(share, 0), 1) * (count - 1)) if math.isfinite(share) else 0 for share in shares]


def sparkline(points: Points, width: int) -> str:
    if len(points := finite(points)) < 2 or width < 1:
        return ""
    values = _resampled(points, width)
    return "".join(_BLOCKS[level] for level in _levels(values, min(values), max(values), len(_BLOCKS)))


def _braille(levels: list[int], height: int, thickness: int) -> list[str]:
    cells = [[0] * (len(levels) // 2) for _ in range(height)]
    for x, level in enumerate(levels):
        before = levels[max(x - 1, 0)]
        lowest, highest = min(level, before + 1), max(level, before - 1)
        for y in range(max(lowest - thickness + 1, 0), highest + 1):
            cells[height - 1 - y // 4][x // 2] |= _DOTS[x % 2][3 - y % 4]
    return ["".join(chr(_BRAILLE + dots) if dots else " " for dots in row) for row in cells]


def line(points: Points, width: int, height: int) -> list[str]:
    """A curve with no axes."""
    if len(points := finite(points)) < 2 or width < 1:
        return [""] * height
    values = _resampled(points, 2 * width)
    return _braille(_levels(values, min(values), max(values), 4 * height), height, 1)


def _ticks(low: float, high: float, most: int) -> dict[float, str]:
    """Round values in this range, with labels that differ."""
    if not 1e-9 * abs(high) < high - low < math.inf:
        return {high: short(high)}
    rough = (high - low) / max(most, 2)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if unit * factor >= rough)
    ticks = [gap * index for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    is_fine = gap < max(abs(low), abs(high)) / 100
    return {tick: f"{tick:.6g}" if is_fine else short(tick) for tick in (ticks if len(ticks) > 1 else (low, high))}


def _step_labels(first: float, last: float, width: int) -> str:
    text, ticks = "", _ticks(first, last, max(width // 14, 4))
    for column, label in zip(_levels(list(ticks), first, last, width), ticks.values(), strict=True):
        start = min(max(column - len(label) // 2, 0), width - len(label))
        if start > len(text) or not text:
            text = text.ljust(start) + label
    return text


def curve(points: Points, width: int, height: int, style: str) -> list[Text]:
    """With values on the left and steps beneath. `points` must hold a finite one."""
    points, rows = finite(points), max(height - 1, 1)
    low, high = min(y for _, y in points), max(y for _, y in points)
    ticks = _ticks(low, high, max(rows // 3, min(rows - 2, 5)))
    levels = _levels(list(ticks), low, high, 4 * rows)
    labels = {rows - 1 - level // 4: label for level, label in zip(levels, ticks.values(), strict=True)}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 2, 1)
    picture = _braille(_levels(_resampled(points, 2 * columns), low, high, 4 * rows), rows, 2)
    lines = [
        Text.assemble((f"{labels.get(index, ''):>{margin}} {'┤' if index in labels else '│'}", "dim"), (row, style))
        for index, row in enumerate(picture)
    ]
    return [*lines, Text(" " * (margin + 2) + _step_labels(points[0][0], points[-1][0], columns), "dim")]
