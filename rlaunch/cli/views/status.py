"""A run's status as text."""

import shlex
import socket
import time

from rich.console import Group, RenderableType
from rich.text import Text

from rlaunch.cli.output import STATE_STYLES, duration, number, table
from rlaunch.runs.status import RunStatus

NO_RUNS = "There are no runs yet. Start one with `rlaunch run -- COMMAND` or `rlaunch up PROFILE`."


def other_host(status: RunStatus) -> str | None:
    return status.host if status.host != socket.gethostname() else None


def start_time(status: RunStatus) -> str:
    """In local time. A run of another year has its date."""
    started = time.localtime(status.started)
    form = "%b %d %H:%M" if started.tm_year == time.localtime().tm_year else "%Y-%m-%d"
    return time.strftime(form, started) if status.started else ""


def description(status: RunStatus) -> list[str]:
    """What tells the run from others."""
    return [status.task or status.profile, *status.labels]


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


def advice(status: RunStatus) -> list[str]:
    name, lines = shlex.quote(status.name), []
    for process in status.processes:
        if process.state == "debugging":
            lines.append(f"{process.name} waits in the debugger: rlaunch attach {name} {process.name}")
    if status.has_ended and any(process.pid for process in status.processes):
        lines.append(f"Some processes are left: rlaunch down {name}")
    if status.state in ("failed", "stopped"):
        lines.append(f"Continue it: rlaunch resume {name}")
    return lines


def run_view(status: RunStatus) -> RenderableType:
    numeric, on_cluster = ("pid", "restarts", "exit"), status.job is not None
    processes = table("process", "state", *numeric, *["node"] * on_cluster, numeric=numeric)
    for p in status.processes:
        exit_code = "-" if p.exit_code is None else str(p.exit_code)
        cells = (str(p.pid or "-"), str(p.restarts), exit_code, *[p.node or "-"] * on_cluster)
        processes.add_row(p.name, state_text(p.state), *cells)
    facts = {
        "task": status.task,
        "labels": ", ".join(status.labels),
        "started": start_time(status),
        "host": other_host(status),
        "game": "  ".join(f"{name} {value:,.2f}" for name, value in status.metrics.items()),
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
