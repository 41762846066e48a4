"""The dashboard's small pictures: bars, sparklines, and curves that fill exactly the cells they are given."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from rich.text import Text

Points = Sequence[tuple[float, float]]
_BLOCKS = "▁▂▃▄▅▆"  # taller ones would touch the line above
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell's two columns, from the top


class Curve(NamedTuple):
    points: Points
    style: str
    thickness: int = 1


class _Box(NamedTuple):
    left: float
    right: float
    low: float
    high: float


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
            values.append(sum(y / (end - start) for _, y in points[start:end]))  # a diverged loss must not overflow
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


def _dots(levels: list[int], first_column: int, height: int, thickness: int) -> dict[tuple[int, int], int]:
    """The braille dots of a line, by row and column. A cell is two dots wide and four high."""
    cells: dict[tuple[int, int], int] = defaultdict(int)
    for x, (level, before) in enumerate(zip(levels, [levels[0], *levels], strict=False), first_column):
        lowest, highest = min(level, before + 1), max(level, before - 1)
        for y in range(max(lowest - thickness + 1, 0), highest + 1):
            cells[height - 1 - y // 4, x // 2] |= _DOTS[x % 2][3 - y % 4]
    return cells


def _plot(curves: Sequence[Curve], box: _Box, width: int, height: int) -> list[Text]:
    """Where curves share a cell, the later one has it."""
    cells: dict[tuple[int, int], tuple[str, str]] = {}
    for points, style, thickness in curves:
        first, last = _levels([points[0][0], points[-1][0]], box.left, box.right, 2 * width)
        levels = _levels(_resampled(points, last - first + 1), box.low, box.high, 4 * height)
        cells |= {at: (chr(_BRAILLE + dots), style) for at, dots in _dots(levels, first, height, thickness).items()}
    rows = ([cells.get((row, column), (" ", "")) for column in range(width)] for row in range(height))
    return [
        Text.assemble(*(("".join(cell for cell, _ in run), style) for style, run in groupby(row, itemgetter(1))))
        for row in rows
    ]


def line(points: Points, width: int, height: int, style: str) -> list[Text]:
    """A curve with no axes."""
    if len(points := finite(points)) < 2 or width < 1:
        return [Text()] * height
    values = _resampled(points, 2 * width)
    return _plot([Curve(points, style)], _Box(points[0][0], points[-1][0], min(values), max(values)), width, height)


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


def chart(curves: Sequence[Curve], width: int, height: int) -> list[Text]:
    """With values on the left and steps beneath. Each curve must be `finite`, and not empty."""
    steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
    box, rows = _Box(min(steps), max(steps), min(values), max(values)), max(height - 1, 1)
    ticks = _ticks(box.low, box.high, max(rows // 3, min(rows - 2, 5)))
    levels = _levels(list(ticks), box.low, box.high, 4 * rows)
    labels = {rows - 1 - level // 4: label for level, label in zip(levels, ticks.values(), strict=True)}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 2, 1)
    lines = [
        Text.assemble((f"{labels.get(index, ''):>{margin}} {'┤' if index in labels else '│'}", "dim"), row)
        for index, row in enumerate(_plot(curves, box, columns, rows))
    ]
    return [*lines, Text(" " * (margin + 2) + _step_labels(box.left, box.right, columns), "dim")]
