"""A comparison in the terminal, or as Markdown or LaTeX."""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from string import ascii_uppercase
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from uniplot import plot_to_string

from rlaunch.cli import output
from rlaunch.common.errors import some
from rlaunch.results import grouping, tables
from rlaunch.results.comparison import Comparison

CURVE_ROWS = 16
MAX_DRAWN_CURVES = 8
MAX_DRAWN_TASKS = 2
MAX_NOTES = 10
MAX_DESCRIPTION = 300
GAP = 2
MIN_NAME_COLUMNS = 16
LABEL_COLUMNS = 12
FRAME_ROWS = 3
MARKS = "+xo*~." + ascii_uppercase


def _fitting(table: tables.Table, width: int) -> Iterator[list[int]]:
    """The columns of each part, where the figures are too many to stand beside the names. Only names may wrap."""
    cells = list(zip(table.headers, *table.rows, strict=True))
    widths = [max(map(cell_len, column)) + GAP for column in cells]
    names = list(range(table.names))
    room = width + GAP - sum(min(widths[column], MIN_NAME_COLUMNS + GAP) for column in names)
    part: list[int] = []
    for column in range(table.names, len(widths)):
        if part and sum(widths[other] for other in (*part, column)) > room:
            yield names + part
            part = []
        part.append(column)
    yield names + part


def _print_table(table: tables.Table) -> None:
    console = output.console()
    for part in _fitting(table, console.width):
        headers = [table.headers[column] for column in part]
        shown = output.table(*headers, numeric=tuple(headers[table.names :]))
        for column in shown.columns[table.names :]:
            column.no_wrap = True
        for row in table.rows:
            shown.add_row(*(row[column] for column in part))
        console.print()
        console.print(shown)
    if table.caption:
        console.print(table.caption, style="dim")


def draw(console: Console, curves: Mapping[str, Sequence[tuple[float, float]]], width: int, height: int) -> Text:
    """Return against steps, within `width` x `height` cells and one more line for each name if several."""
    drawn = {name: curve for name, curve in curves.items() if curve}
    several = len(drawn) > 1
    in_colour = console.is_terminal and not console.no_color
    needs_letters = (several and not in_colour) or not console.encoding.startswith("utf")
    picture = plot_to_string(
        [[y for _, y in curve] for curve in drawn.values()],
        [[x for x, _ in curve] for curve in drawn.values()],
        lines=[len(curve) > 1 for curve in drawn.values()],
        width=max(width - LABEL_COLUMNS, 10),
        height=max(height - FRAME_ROWS, 2),
        character_set="ascii" if needs_letters else "braille",
        force_ascii_characters=list(islice(cycle(MARKS), len(drawn))),  # uniplot fails with fewer marks than curves
        color=in_colour,
        legend_labels=list(drawn) if several else None,
        x_gridlines=[],
        y_gridlines=[],
    )
    return Text.from_ansi(picture, no_wrap=True, overflow="crop")


def _print_curves(comparison: Comparison) -> None:
    """A terminal can tell few curves apart, so it gets the best. `--plot` draws them all."""
    console, tasks = output.console(), comparison.tasks
    for task in tasks if len(tasks) <= MAX_DRAWN_TASKS else ():
        groups = [group for group in comparison.groups if group.task == task and group.curve]
        if len(groups) > MAX_DRAWN_CURVES:
            console.print(f"The best {MAX_DRAWN_CURVES} of {len(groups)} settings:", style="dim")
            sign = 1 if comparison.minimize else -1
            groups.sort(key=lambda g: (not g.runs, sign * end if math.isfinite(end := g.curve[-1][1]) else math.inf))
        lines = {
            group.method + " (unfinished)" * (not group.runs): [
                (step, mean) for step, mean, _ in group.curve if math.isfinite(mean)
            ]
            for group in groups[:MAX_DRAWN_CURVES]
        }
        if any(lines.values()):
            if len(tasks) > 1:
                console.print(task or "", style="bold")
            console.print(draw(console, lines, min(console.width, 100), CURVE_ROWS - 4 * (len(tasks) > 1)))


def _print_settings(comparison: Comparison) -> None:
    """Of the rows whose labels had no room for them."""
    described = grouping.descriptions([group.settings for group in comparison.groups])
    for group, settings in zip(comparison.groups, described, strict=True):
        if set(settings.split()) - set(group.label.split()) and len(comparison.tasks) == 1:
            output.console().print(f"{group.label}: {textwrap.shorten(settings, MAX_DESCRIPTION)}", style="dim")


def print_notes(comparison: Comparison, say: Callable[[str], object] = output.note) -> None:
    for name, why in comparison.skipped.items():
        say(f"{name} is left out: {why}")
    for note in comparison.notes[:MAX_NOTES]:
        say(note)
    if len(comparison.notes) > MAX_NOTES:
        say(f"--json has {len(comparison.notes) - MAX_NOTES} more such notes.")


def show_as(render: Callable[[tables.Table], Iterable[str]], comparison: Comparison, with_iqm: bool) -> None:
    print("\n\n".join("\n".join(render(table)) for table in tables.tables(comparison, with_iqm)))
    print_notes(comparison)


def show(comparison: Comparison, as_json: bool, with_iqm: bool = False) -> None:
    if as_json:
        output.print_json(comparison)
        return
    _print_curves(comparison)
    for table in tables.tables(comparison, with_iqm):
        _print_table(table)
    _print_settings(comparison)
    print_notes(comparison, lambda note: output.console().print(note, style="yellow"))


def show_curves(run: dict[str, Any], in_full: bool) -> None:
    """What `rlaunch curves` has found of one run."""
    how = f"the mean of the last {run['window']} values" if run["window"] > 1 else "the latest value"
    verdict = run["problem"] or f"the return is {how} of '{run['return_tag']}'"
    output.console().print(f"{run['name']}: {verdict}.", style="yellow" if run["problem"] else None)
    if in_full and run["curves"]:
        table = output.table("curve", "values", "step", "latest", "from", numeric=("values", "step", "latest"))
        for curve in run["curves"]:
            latest = "not finite" if curve["latest"] is None else f"{curve['latest']:.6g}"
            table.add_row(curve["name"], f"{curve['values']:,}", f"{curve['step']:,}", latest, some(curve["files"], 2))
        output.console().print(table)
