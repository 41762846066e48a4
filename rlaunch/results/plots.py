"""A comparison's curves as a figure."""

import math
import re
import shlex
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.intervals import t_quantile
from rlaunch.common.printable import printable
from rlaunch.results.comparison import Comparison
from rlaunch.results.reading import Curve, Floats
from rlaunch.results.tables import spoken, window_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GRID_POINTS = 1000
DRAWN_EVERY = 3
DEFAULT_SMOOTHING_SHARE = 0.05
MAX_PANELS = 64
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
BANDS = {
    "se": "one standard error",
    "ci": "the 95% interval",
    "std": "one standard deviation",
    "range": "the lowest to the highest",
    "none": "",
}
# Okabe and Ito's colours, which people with colour blindness can tell apart. The dashes repeat them.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("solid", "dashed", "dotted", "dashdot")
STYLE: dict[Any, Any] = {
    "text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.titlesize": 9, "legend.fontsize": 8,
    "xtick.labelsize": 8, "ytick.labelsize": 8, "axes.spines.top": False, "axes.spines.right": False,
    "figure.labelsize": 9, "figure.titlesize": 10, "lines.linewidth": 1.4,
    "pdf.fonttype": 42,  # many journals refuse the default, Type 3
}  # fmt: skip


@dataclass(frozen=True)
class PlotOptions:
    smooth: float | None = None  # the window in steps
    band: str = "se"
    size: tuple[float, float] | None = None  # in inches
    columns: int | None = None
    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    caption: bool = True

    def __post_init__(self) -> None:
        if self.band not in BANDS:
            raise UserError(f"--band: there is no band '{self.band}'. {suggest(self.band, BANDS)}")


class Line(NamedTuple):
    steps: Floats
    mean: Floats
    low: Floats
    high: Floats


def require_package(package: str, flag: str) -> None:
    """A light install has neither matplotlib nor TensorBoard."""
    if find_spec(package) is None:
        raise UserError(f"{flag} needs {package}. Install it: {shlex.quote(sys.executable)} -m pip install {package}")


def check_picture_name(path: Path) -> None:
    require_package("matplotlib", "--plot")
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise UserError(f"--plot: end the file's name in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not path.expanduser().parent.is_dir():
        raise UserError(f"--plot: there is no folder {path.parent}. Make it, or choose another.")


def parse_size(text: str) -> tuple[float, float]:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*[x\u00d7,]\s*(\d*\.?\d+)\s*(in)?\s*", text, re.I)
    if not match or not all(1.5 <= float(side) <= 50 for side in match.group(1, 2)):
        raise UserError(f"--size: write the width and height in inches, from 1.5 to 50, such as 5.5x3, not '{text}'.")
    return float(match[1]), float(match[2])


def parse_steps(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d\d?)?)([km]?)", re.sub(r"[\s_,]", "", text.lower()))
    if not match:
        raise UserError(f"--smooth: write a number of steps, such as 20k, or 0 for none, not '{text}'.")
    return float(match[1]) * {"": 1, "k": 1e3, "m": 1e6}[match[2]]


def default_smoothing(curves: Sequence[Curve]) -> float:
    """About a twentieth of the longest curve, as a round number of steps."""
    share = DEFAULT_SMOOTHING_SHARE * max((int(c.steps[-1] - c.steps[0]) for c in curves if len(c)), default=0)
    return float(f"{share:.0e}") if share >= 1 else 0


def moving_average(values: Floats, reach: int) -> Floats:
    """Each value with the `reach` on either side of it. Near an end the window narrows, to stay centred."""
    at = np.arange(len(values))
    reaches = np.minimum(reach, np.minimum(at, at[::-1]))
    return np.array([values[i - r : i + r + 1].mean() for i, r in zip(at, reaches, strict=True)])


def mean_line(curves: Sequence[Curve], smooth: float, band: str) -> Line:
    """Each seed is smoothed, and then the seeds are averaged. One that ended early counts at its last value."""
    first, last = max(curve.steps[0] for curve in curves), max(curve.steps[-1] for curve in curves)
    steps = np.linspace(first, last, GRID_POINTS if last > first else 1)
    reach = round(smooth / 2 / (steps[1] - steps[0])) if last > first else 0
    runs = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
    runs[~np.isfinite(runs)] = np.nan
    runs = np.array([moving_average(run, min(reach, GRID_POINTS)) for run in runs]) if reach else runs
    mean, count = runs.mean(axis=0), len(runs)
    if count == 1 or band == "none":
        return Line(steps, mean, mean, mean)
    if band == "range":
        return Line(steps, mean, runs.min(axis=0), runs.max(axis=0))
    scale = {"std": 1, "se": 1 / math.sqrt(count), "ci": t_quantile(count - 1) / math.sqrt(count)}[band]
    half = scale * runs.std(axis=0, ddof=1)
    return Line(steps, mean, mean - half, mean + half)


def _caption(comparison: Comparison, windows: Sequence[float], band: str) -> str:
    parts = [f"Mean of {window}"] if (window := window_text(comparison)) else []
    if len(set(windows)) > 1:
        parts.append("smoothed over the steps in each title")
    else:
        parts.append(f"smoothed over {windows[0]:,.0f} steps" if windows[0] else "not smoothed")
    text = ", ".join(parts)
    counts = sorted({sum(len(curve) > 0 for curve in curves) for curves in comparison.curves} - {0})
    if counts and counts[-1] > 1 and BANDS[band]:
        text += f". Band: {BANDS[band]} of {counts[0] if len(counts) == 1 else f'{counts[0]} to {counts[-1]}'} seeds"
    if count := sum(len(group.left_out) for group in comparison.groups if group.runs):
        text += f". {count} unfinished or short run(s) left out"
    return f"{text[0].upper()}{text[1:]}."


def _draw_panel(axes: "Axes", comparison: Comparison, task: str | None, options: PlotOptions) -> float:
    """Returns the window that it smoothed by."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    methods = [aggregate.label for aggregate in comparison.aggregates]
    own = [(g, curves) for g, curves in zip(comparison.groups, comparison.curves, strict=True) if g.task == task]
    smooth = options.smooth
    if smooth is None:
        smooth = default_smoothing([curve for _, curves in own for curve in curves])
    for group, curves in own:
        if drawn := [curve for curve in curves if len(curve)]:
            line, (dashes, colour) = mean_line(drawn, smooth, options.band), divmod(methods.index(group.method), 7)
            steps, mean, low, high = (values[::DRAWN_EVERY] for values in line)
            style: dict[str, Any] = {"color": COLOURS[colour], "linestyle": DASHES[dashes % len(DASHES)]}
            axes.plot(steps, mean, marker="o" if len(steps) == 1 else "", gid=str(methods.index(group.method)), **style)
            axes.fill_between(steps, low, high, color=COLOURS[colour], alpha=0.18, linewidth=0)
    axes.margins(x=0, y=0.04)
    axes.set_xlim(left=min(0, axes.get_xlim()[0]))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25, linewidth=0.6)
    return smooth


def draw(comparison: Comparison, options: PlotOptions) -> "Figure":
    """A panel for each task, with one colour for a setting in all of them. Call it within STYLE."""
    from matplotlib.figure import Figure

    tasks = comparison.tasks
    if len(tasks) > MAX_PANELS:
        raise UserError(f"--plot draws up to {MAX_PANELS} tasks, and these runs have {len(tasks)}. Name fewer runs.")
    columns = min(options.columns or (3 if len(tasks) <= 3 else math.ceil(math.sqrt(len(tasks)))), len(tasks))
    rows = math.ceil(len(tasks) / columns)
    width, height = options.size or ((5.5, 3.6) if len(tasks) == 1 else (max(2.4 * columns, 5.5), 2 * rows + 1))
    figure = Figure(figsize=(width, height), dpi=200, layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(len(tasks))]
    windows = [_draw_panel(axes, comparison, task, options) for axes, task in zip(panels, tasks, strict=True)]
    for number, (axes, task, window) in enumerate(zip(panels, tasks, windows, strict=True)):
        stated = f" ({window:,.0f})" if len(set(windows)) > 1 and options.caption else ""
        axes.set_title(printable(task or "") + stated if len(tasks) > 1 or options.title is None else "")
        if number + columns >= len(tasks):
            axes.set_xlabel("steps" if options.xlabel is None else options.xlabel)
        if number % columns == 0:
            axes.set_ylabel(printable(spoken(comparison.metric)) if options.ylabel is None else options.ylabel)
    if options.title:
        figure.suptitle(options.title)
    lines = {int(line.get_gid() or 0): line for axes in panels for line in axes.lines}
    unfinished = {group.method for group in comparison.groups if group.curve and not group.runs}
    labels = [comparison.aggregates[number].label for number in sorted(lines)]
    labels = [printable(label) + " (unfinished)" * (label in unfinished) for label in labels]
    caption = textwrap.fill(_caption(comparison, windows, options.band), int(width * 19)) if options.caption else None
    # Below the panels, where it hides no curve. At this font's size a character is about 0.068 inches wide.
    per_row = max(int(width / (0.068 * max(map(len, labels), default=0) + 0.55)), 1)
    legend = figure.legend(
        [lines[number] for number in sorted(lines)], labels, loc="outside lower center", frameon=False,
        ncols=math.ceil(len(labels) / math.ceil(len(labels) / per_row)) if labels else 1,
        title=caption, title_fontsize=7, columnspacing=1.2,
    )  # fmt: skip
    legend.get_title().set(color="0.35", multialignment="center")
    if options.size is None:  # the legend of a large sweep must not squeeze the curves
        figure.set_figheight(height + 0.18 * (math.ceil(len(labels) / per_row) - 1))
    return figure


def write_plot(comparison: Comparison, path: Path, options: PlotOptions) -> None:
    from matplotlib import rc_context

    check_picture_name(path)
    with rc_context(STYLE):
        try:
            draw(comparison, options).savefig(path)
        except OSError as error:
            raise UserError(f"--plot: cannot write {path}: {error.strerror}. Choose another file.") from None
