"""Many runs as a table, a line for each."""

from collections.abc import Sequence

from rich.text import Text

from rlaunch.cli import output
from rlaunch.cli.views import frame
from rlaunch.cli.views import status as status_view
from rlaunch.runs.status import RunStatus

_NUMERIC = ("step", "steps/s", "return", "left", "restarts")
_ALWAYS = ("run", "state", "started", "task", "step", "return")
MIN_TEXT_COLUMNS = 12
# What a narrow terminal gives up, in order: a column, or all of it beyond a width.
_SAVINGS = (
    ("task", 28), ("labels", 28), ("steps/s", 0), ("restarts", 0), ("task", 16), ("labels", 16), ("left", 0),
    ("task", MIN_TEXT_COLUMNS), ("labels", MIN_TEXT_COLUMNS), ("host", MIN_TEXT_COLUMNS), ("step", 0), ("return", 0),
    ("task", 0), ("labels", 0), ("started", 0),
)  # fmt: skip


def _cells(status: RunStatus) -> dict[str, str]:
    restarts = sum(process.restarts for process in status.processes)
    return {
        "run": status.name,
        "state": status.state,
        "host": status_view.other_host(status) or "",
        "started": status_view.start_time(status),
        "task": status.task or status.profile,
        "step": f"{status.step:,}" if status.step else "",
        "steps/s": f"{status.steps_per_second:,.0f}" if status.steps_per_second else "",
        "return": "" if status.mean_return is None else output.number(status.mean_return),
        "left": "" if status.seconds_left is None else output.duration(status.seconds_left),
        "restarts": str(restarts or ""),
        "labels": ", ".join(status.labels),
    }


def _widths(rows: list[dict[str, str]], room: int) -> dict[str, int]:
    """Of the columns that have something to show, and fit."""
    used = [name for name in rows[0] if name in _ALWAYS or any(row[name] for row in rows)]
    widths = {name: max(len(name), *(Text(row[name]).cell_len for row in rows)) for name in used}
    for name, most in _SAVINGS:
        excess = sum(width + 2 for width in widths.values() if width) - 2 - room
        if name in widths and excess > 0:
            widths[name] = most and min(widths[name], max(most, widths[name] - excess))
    return {name: width for name, width in widths.items() if width}


def _line(cells: dict[str, Text], widths: dict[str, int]) -> Text:
    for name in widths.keys() & _NUMERIC:
        cells[name].pad_left(widths[name] - cells[name].cell_len)
    return Text("  ").join(frame.fitted(cells[name], width) for name, width in widths.items())


def _remark(status: RunStatus) -> Text:
    """Why a run failed or waits. Those that ended as they should, or are live elsewhere, need no words."""
    if status.state in ("finished", "stopped", "elsewhere"):
        return Text()
    return Text(" ".join((status_view.cause(status) or "").split()), "red" if status.state == "failed" else "yellow")


def lines(statuses: Sequence[RunStatus], width: int) -> list[Text]:
    """A remark that does not fit on its run's line goes beneath it."""
    rows = [_cells(status) for status in statuses]
    widths = _widths(rows, width)
    result = [_line({name: Text(name, "bold") for name in widths}, widths)]
    for status, row in zip(statuses, rows, strict=True):
        cells = {name: Text(cell or "-" * (name in _ALWAYS)) for name, cell in row.items()}
        result.append(_line(cells | {"state": status_view.state_text(status.state)}, widths))
        if (remark := _remark(status)) and result[-1].cell_len + 2 + remark.cell_len <= width:
            result[-1].append("  ").append_text(remark)
        elif remark:
            result += [Text("  ") + part for part in remark.wrap(output.console(), max(width - 2, 1))]
    for line in result:
        line.rstrip()
    return result


def print_runs(statuses: Sequence[RunStatus]) -> None:
    console = output.console()
    console.print(Text("\n").join(lines(statuses, console.width)), soft_wrap=True)
