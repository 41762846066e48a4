"""Statuses as text: one run in full, or many as a table."""

import shlex
import socket
import time
from collections.abc import Mapping, Sequence

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from rlaunch.cli.output import STATE_STYLES, console, duration, fitted, number, table
from rlaunch.runs.status import ProcessStatus, RunStatus

NO_RUNS = "There are no runs yet. Start one with `rlaunch run -- COMMAND` or `rlaunch up PROFILE`."
_NUMERIC = ("step", "steps/s", "return", "left", "restarts")
_ALWAYS = ("run", "state", "started", "task", "step", "return")
# What a narrow terminal gives up, in order: a column, or all of it beyond a width.
_SAVINGS = (
    ("task", 28), ("labels", 28), ("steps/s", 0), ("restarts", 0), ("task", 16), ("labels", 16), ("left", 0),
    ("task", 12), ("labels", 12), ("host", 12), ("settings", 40), ("step", 0), ("task", 0), ("started", 0),
    ("settings", 24), ("labels", 0), ("run", 24), ("settings", 12), ("return", 0),
)  # fmt: skip


def other_host(status: RunStatus) -> str | None:
    return status.host if status.host != socket.gethostname() else None


def start_time(status: RunStatus) -> str:
    """In local time. A run of another year has its date."""
    started = time.localtime(status.started)
    form = "%b %d %H:%M" if started.tm_year == time.localtime().tm_year else "%Y-%m-%d"
    return time.strftime(form, started) if status.started else ""


def cause(status: RunStatus) -> str | None:
    """Why the run ended or waits, in one line, with the end of its error."""
    last_line = (status.error or "").strip().rpartition("\n")[2]
    return ": ".join(filter(None, (status.reason, last_line.strip()))) or None


def state_text(state: str) -> Text:
    return Text(state, style=STATE_STYLES.get(state, ""))


def headline(status: RunStatus) -> Text:
    reason = f": {status.reason}" if status.reason else ""
    return Text.assemble((status.name, "bold"), " ", state_text(status.state), reason)


def progress_line(status: RunStatus) -> str:
    parts = [f"step {status.step:,}" + (f"/{status.steps:,}" if status.steps else "")]
    if not status.has_ended:
        parts.append(f"{status.steps_per_second:,.0f} steps/s")
    parts.append(f"return {number(status.mean_return)}")
    if status.seconds_left is not None:
        parts.append(f"{duration(status.seconds_left)} left")
    elif status.has_ended:
        parts.append(f"trained for {duration(status.seconds)}")
    return "   ".join(parts)


def time_split_line(split: dict[str, float]) -> str:
    return "  ".join(f"{name} {share:.0%}" for name, share in split.items())


def latest_trouble(status: RunStatus) -> str | None:
    troubled = [process for process in status.processes if process.cause]
    if not troubled:
        return None
    process = max(troubled, key=lambda process: process.error_time or 0)
    last_line = f": {process.error.splitlines()[-1]}" if process.error else ""
    return f"{process.name} {process.cause}{last_line}"


def waits_for(process: ProcessStatus) -> str:
    return process.activity or "waits for a restart" * process.held


def advice(status: RunStatus) -> list[str]:
    name, lines = shlex.quote(status.name), []
    for process in status.processes:
        if process.state == "debugging":
            lines.append(f"{process.name} waits in the debugger: rlaunch attach {name} {process.name}")
        elif process.held and not status.has_ended:
            lines.append(f"{process.name} waits to be started again: rlaunch restart {name} {process.name}")
        elif process.activity:
            lines.append(f"{process.name}: {process.activity}")
    if status.has_ended and any(process.pid for process in status.processes):
        lines.append(f"Some processes are left: rlaunch down {name}")
    if status.state in ("failed", "stopped"):
        lines.append(f"Continue it: rlaunch resume {name}")
    return lines


def run_view(status: RunStatus, settings: str = "") -> RenderableType:
    numeric, on_cluster = ("pid", "restarts", "exit"), status.job is not None
    processes = table("process", "state", *numeric, *["node"] * on_cluster, numeric=numeric)
    for p in status.processes:
        exit_code = "-" if p.exit_code is None else str(p.exit_code)
        cells = (str(p.pid or "-"), str(p.restarts), exit_code, *[p.node or "-"] * on_cluster)
        processes.add_row(p.name, state_text(p.state), *cells)
    facts = {
        "task": status.task,
        "settings": settings,
        "labels": ", ".join(status.labels),
        "started": start_time(status),
        "host": other_host(status),
        "metrics": "  ".join(f"{name} {value:,.2f}" for name, value in status.metrics.items()),
        "time": status.time_split and time_split_line(status.time_split),
        "tensorboard": status.tensorboard,
        "tunnel": status.tunnel,
        "slurm job": status.job,
        "directory": status.dir,
        "latest error": None if status.error else latest_trouble(status),
    }
    parts: list[RenderableType] = [headline(status), progress_line(status)]
    parts += [*(f"{label}: {value}" for label, value in facts.items() if value), "", processes]
    if status.error:
        parts += ["", Text(status.error, style="red")]
    return Group(*parts, *advice(status))


def _cells(status: RunStatus, settings: str) -> dict[str, str]:
    restarts = sum(process.restarts for process in status.processes)
    return {
        "run": status.name,
        "state": status.state,
        "settings": settings,
        "host": other_host(status) or "",
        "started": start_time(status),
        "task": status.task or status.profile,
        "step": f"{status.step:,}" if status.step else "",
        "steps/s": f"{status.steps_per_second:,.0f}" if status.steps_per_second else "",
        "return": "" if status.mean_return is None else number(status.mean_return),
        "left": "" if status.seconds_left is None else duration(status.seconds_left),
        "restarts": str(restarts or ""),
        "labels": ", ".join(status.labels),
    }


class RunTable:
    """A line for each run, with the columns that have something to show and fit in `width`."""

    def __init__(self, statuses: Sequence[RunStatus], settings: Mapping[str, str], width: int) -> None:
        self._statuses = statuses
        self._rows = [_cells(status, settings.get(status.name, "")) for status in statuses]
        columns = {name: {row[name] for row in self._rows} for name in (self._rows[0] if statuses else ())}
        used = {name: cells for name, cells in columns.items() if name in _ALWAYS or any(cells)}
        widths = {name: max(len(name), *map(cell_len, cells)) for name, cells in used.items()}
        for name, most in _SAVINGS:
            excess = sum(taken + 2 for taken in widths.values() if taken) - 2 - width
            if name in widths and excess > 0:
                widths[name] = most and min(widths[name], max(most, widths[name] - excess))
        self._widths = {name: taken for name, taken in widths.items() if taken}

    def _line(self, cells: dict[str, Text]) -> Text:
        for name in self._widths.keys() & _NUMERIC:
            cells[name].pad_left(self._widths[name] - cells[name].cell_len)
        return Text("  ").join(fitted(cells[name], width) for name, width in self._widths.items())

    def heading(self) -> Text:
        return self._line({name: Text(name, "bold") for name in self._widths})

    def line(self, index: int) -> Text:
        cells = {name: Text(cell or "-" * (name in _ALWAYS)) for name, cell in self._rows[index].items()}
        return self._line(cells | {"state": state_text(self._statuses[index].state)})


def remark(status: RunStatus) -> Text:
    """Why a run failed or waits. Those that ended as they should, or are live elsewhere, need no words."""
    if status.state in ("finished", "stopped", "elsewhere"):
        return Text()
    return Text(" ".join((cause(status) or "").split()), "red" if status.state == "failed" else "yellow")


def print_runs(statuses: Sequence[RunStatus], settings: Mapping[str, str]) -> None:
    """A remark that does not fit on its run's line goes beneath it."""
    width = console().width
    runs = RunTable(statuses, settings, width)
    lines = [runs.heading()]
    for index, status in enumerate(statuses):
        lines.append(runs.line(index))
        if (words := remark(status)) and lines[-1].cell_len + 2 + words.cell_len <= width:
            lines[-1].append("  ").append_text(words)
        elif words:
            lines += [Text("  ") + part for part in words.wrap(console(), max(width - 2, 1))]
    for line in lines:
        line.rstrip()
    console().print(Text("\n").join(lines), soft_wrap=True)
