"""A comparison in the terminal, or as Markdown or LaTeX."""

import math
from collections.abc import Callable, Iterable, Iterator

from rich.cells import cell_len

from rlaunch.cli import output
from rlaunch.cli.views import curves
from rlaunch.results import grouping, tables
from rlaunch.results.comparison import Comparison

CURVE_ROWS = 16
MAX_DRAWN_CURVES = 8
MAX_DRAWN_TASKS = 2
MAX_NOTES = 10
GAP = 2
MIN_NAME_COLUMNS = 16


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


def _print_curves(comparison: Comparison) -> None:
    """A terminal can tell few curves apart, so it gets the best. `--plot` draws them all."""
    console, tasks = output.console(), comparison.tasks
    for task in tasks if len(tasks) <= MAX_DRAWN_TASKS else ():
        groups = [group for group in comparison.groups if group.task == task and group.curve]
        if len(groups) > MAX_DRAWN_CURVES:
            console.print(f"The best {MAX_DRAWN_CURVES} of {len(groups)} settings:", style="dim")
            groups.sort(key=lambda group: -end if math.isfinite(end := group.curve[-1][1]) else math.inf)
        lines = {
            group.method: [(step, mean) for step, mean, _ in group.curve if math.isfinite(mean)]
            for group in groups[:MAX_DRAWN_CURVES]
        }
        if any(lines.values()):
            if len(tasks) > 1:
                console.print(task or "", style="bold")
            console.print(curves.draw(console, lines, min(console.width, 100), CURVE_ROWS - 4 * (len(tasks) > 1)))


def _print_settings(comparison: Comparison) -> None:
    """Of the rows whose labels had no room for them."""
    described = grouping.descriptions([group.settings for group in comparison.groups])
    for group, settings in zip(comparison.groups, described, strict=True):
        if len(settings) > grouping.MAX_LABEL and len(comparison.tasks) == 1:
            output.console().print(f"{group.label}: {settings}", style="dim")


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
