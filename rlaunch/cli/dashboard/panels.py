"""What the dashboard shows of one run: reading it, and drawing each panel as lines of text."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil
from rich.text import Text

from rlaunch.cli import listing
from rlaunch.cli.dashboard import charts
from rlaunch.cli.output import STATE_STYLES, duration, fitted, number
from rlaunch.cli.views import status as status_view
from rlaunch.curves.reading import Curves
from rlaunch.machine.gpus import gpu_usage
from rlaunch.runs import logs
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus

MAX_SCALARS, SCALAR_POINTS = 12, 80
CURVES_SHARE = 0.01  # of a core
_FIRST_SCALARS = [re.compile(words, re.IGNORECASE) for words in ("loss", "entropy", "kl|norm|variance")]
# Counters, and the constants that `doctor` compares with.
_NOT_LISTED = re.compile(
    r"(.*[/_])?((time)?steps?|frames|epoch|iterations?|timestamp|runtime)|max_entropy|first_return.*"
)
_ASCII = str.maketrans(
    dict(zip("─│┤━●·…▁▂▃▄▅▆", "-|+=*-~__..--", strict=True)) | dict.fromkeys(map(chr, range(0x2801, 0x2900)), "*")
)


class Usage(NamedTuple):
    cores: float
    memory_bytes: int


class Scalar(NamedTuple):
    latest: float
    points: charts.Points


@dataclass
class Details:
    status: RunStatus
    returns: charts.Points = ()
    scalars: dict[str, Scalar] = field(default_factory=dict)
    usage: dict[int, Usage] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    output_of: str | None = None
    curves_due: float = field(default=0, compare=False)


def _usage(pids: list[int]) -> dict[int, Usage]:
    """Of each program with all that it has started. CPU use is measured between two calls, so the first gives 0."""
    known: dict[int, psutil.Process] = {}
    children: dict[int, list[int]] = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):  # it keeps each object, and so its last reading
        known[process.pid] = process
        children[process.info["ppid"]].append(process.pid)
    usage = {}
    for pid in known.keys() & pids:
        family, cores, memory = [pid], 0.0, 0
        for member in family:
            family += children.pop(member, [])
            with suppress(psutil.Error):
                cores += known[member].cpu_percent() / 100
                memory += known[member].memory_info().rss
        usage[pid] = Usage(cores, memory)
    return usage


def _scalars(curves: Curves) -> dict[str, Scalar]:
    """Losses first. Shares of dropped gradients and their like are left out while they are 0."""
    latest = {name: value for name, value in curves.latest().items() if value or "share" not in name}
    names = [name for name in latest if name != curves.index.return_tag and not _NOT_LISTED.fullmatch(name)]
    names.sort(key=lambda name: [not pattern.search(name.rpartition("/")[2]) for pattern in _FIRST_SCALARS])
    return {name: Scalar(latest[name], curves.sample(name, SCALAR_POINTS)) for name in names[:MAX_SCALARS]}


def read_returns(run: RunDir) -> charts.Points:
    try:
        return charts.finite(Curves(run).sample())
    except Exception:  # a damaged run has no curve, and must not hide the others
        return ()


def first_process(status: RunStatus) -> str | None:
    """The one whose output is shown until another is chosen: one in trouble, or else the first."""
    return next((p.name for p in sorted(status.processes, key=lambda p: (p.optional, not p.cause))), None)


def read_details(run: RunDir, process: str | None = None, before: Details | None = None) -> Details:
    """The curves cost most, so those of `before` serve for a while."""
    status = listing.status_or_damaged(run)
    details = Details(status, shares=dict(status.time_split or {}), output_of=process or first_process(status))
    try:
        details.output = logs.tail(run.log(details.output_of)) if details.output_of else []
        if before and before.status.state == status.state and time.monotonic() < before.curves_due:
            details.returns, details.scalars, details.curves_due = before.returns, before.scalars, before.curves_due
        else:
            began, curves = time.thread_time(), Curves(run)
            details.returns, details.scalars = charts.finite(curves.sample()), _scalars(curves)
            details.curves_due = time.monotonic() + (time.thread_time() - began) / CURVES_SHARE
    except Exception as error:  # a file can be wrong in more ways than could be listed
        details.output = [*details.output, f"Its files cannot be read: {error!r}"]
    if pids := [p.pid for p in status.processes if p.pid and not p.node and status.state != "elsewhere"]:
        details.usage, details.gpus = _usage(pids), gpu_usage()
        details.shares["machine cpu"] = psutil.cpu_percent() / 100
        details.shares["machine ram"] = psutil.virtual_memory().percent / 100
    return details


def heading(status: RunStatus, settings: str = "") -> Text:
    state = Text(f"● {status.state}", STATE_STYLES.get(status.state, ""))
    facts = filter(None, (settings, status.task or status.profile, *status.labels, status.tensorboard))
    return Text.assemble((status.name, "bold"), " ", state, (f"  {' · '.join(facts)}", "dim"))


def _progress_bar(status: RunStatus, goal: int, width: int) -> Text:
    share = min(status.step / goal, 1)
    text = Text.assemble((f" {math.floor(100 * share):3}%", "bold"))
    text.append(f"  {charts.short(status.step)} of {charts.short(goal)} steps")
    if status.seconds_left is not None:
        text.append(f"  {duration(status.seconds_left)} left")
    return charts.bar(share, max(width - text.cell_len, 0), STATE_STYLES.get(status.state, "cyan")) + text


def summary(status: RunStatus, settings: str, width: int) -> list[Text]:
    lines = [heading(status, settings)]
    if status.steps:
        lines.append(_progress_bar(status, status.steps, width))
    if status.step or status.mean_return is not None:
        figures = {"return": number(status.mean_return)} | ({} if status.steps else {"step": f"{status.step:,}"})
        figures |= {} if status.has_ended else {"steps/s": f"{status.steps_per_second:,.0f}"}
        figures |= {"episodes": f"{status.episodes:,}"} if status.episodes else {}
        figures |= {"time": duration(status.seconds)}
        lines.append(Text("   ").join(Text.assemble((f"{k} ", "dim"), (v, "bold")) for k, v in figures.items()))
    if cause := status_view.cause(status):
        lines.append(Text(cause, "red" if status.state in ("failed", listing.DAMAGED) else ""))
    elif trouble := status_view.latest_trouble(status):
        lines.append(Text(f"latest error: {trouble}", "red"))
    return lines + [Text(line, "magenta") for line in status_view.advice(status)[:1]]


def returns(curves: Sequence[charts.Curve], width: int, height: int) -> list[Text]:
    if drawn := [curve for curve in curves if curve.points]:
        return charts.chart(drawn, width, height)
    return [*[Text()] * (height // 2), Text("The curve starts when an episode has ended.".center(width), "dim")]


def best(points: charts.Points) -> str:
    return f"highest {number(max(value for _, value in points))}" if points else ""


def losses(scalars: Mapping[str, Scalar], width: int, height: int) -> list[Text]:
    """A line for each scalar, or a small curve for each where there is room."""
    has_curves = height >= 4 * min(len(scalars), 4)
    names = list(scalars)[: height // 4 if has_curves else height]
    endings = Counter(name.rpartition("/")[2] for name in names)
    labels = [name if endings[ending := name.rpartition("/")[2]] > 1 else ending for name in names]
    label_width = min(max(map(len, labels), default=0), width - 16)
    lines = []
    for name, label in zip(names, labels, strict=True):
        latest, points = scalars[name]
        value = Text(f"{charts.short(latest):>8}", "bold")
        if has_curves:
            lines.append(fitted(Text(label), width - 8) + value)
            lines += charts.line(points, width, height // len(names) - 1, "magenta")
        else:
            spark = Text(" " + charts.sparkline(points, width - label_width - 10), "magenta")
            lines.append(Text.assemble(fitted(Text(label), label_width), " ", value, spark))
    return lines


def processes(details: Details, width: int) -> list[Text]:
    def cells(process: ProcessStatus) -> list[Text]:
        own = details.usage.get(process.pid or 0)
        return [
            Text(process.name[:24]),
            status_view.state_text(process.state),
            charts.bar(own.cores, 20, "cyan") if own and width >= 84 else Text(),
            Text.assemble(f"{own.cores:4.0%}", (" cpu", "dim")) if own else Text(),
            Text(f"{own.memory_bytes / 2**20:5,.0f} MiB" if own else ""),
            Text(f"{process.restarts} restart{'s' * (process.restarts > 1)}" if process.restarts else "", "red"),
            Text(status_view.waits_for(process), "yellow"),
            Text(" ".join(filter(None, (process.node, process.device if process.device != "cpu" else None)))),
            Text(f"pid {process.pid}" if process.pid and width >= 64 else "", "dim"),
        ]

    rows = [cells(process) for process in details.status.processes]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    return [Text("  ").join(fitted(cell, size) for cell, size in zip(row, widths, strict=True) if size) for row in rows]


def load(details: Details, width: int, height: int) -> list[Text]:
    """Where the workers' time goes, and then how busy the machine is."""
    gpus = details.gpus[: max(height - 2, 1)]
    lines = [
        Text.assemble(f"{name:12}", charts.bar(share, width - 17, "blue"), (f"{share:5.0%}", "bold"))
        for name, share in details.shares.items()
    ]
    return [*lines[: height - len(gpus)], *map(Text, gpus)]


def output(details: Details, height: int) -> list[Text]:
    return [Text(line) for line in details.output[-height:]] or [Text("Nothing has been printed yet.", "dim")]


def _titled(title: str, lines: Sequence[Text], width: int) -> list[Text]:
    rule = Text.assemble(("── ", "dim"), (title, "bold cyan"), (" " + "─" * (width - len(title) - 4), "dim"))
    return [fitted(line, width) for line in (rule, *lines)] if lines else []


def _beside(left: list[Text], right: list[Text], width: int) -> Iterator[Text]:
    for row in range(max(len(left), len(right))):
        yield Text.assemble(*(left[row : row + 1] or [Text(" " * width)]), "  ", *right[row : row + 1])


def picture(runs: listing.RunList, width: int, ascii_only: bool) -> Text:
    """For a pipe: the runs, and the panels of the first."""
    if not (listed := runs.read()):
        return Text(status_view.NO_RUNS)
    lines = []
    if len(listed) > 1:
        table = status_view.RunTable([it.status for it in listed], runs.settings, width)
        lines = [table.heading(), *map(table.line, range(len(listed))), Text()]
    if (details := read_details(listed[0].run)).usage:
        time.sleep(0.3)  # CPU use is measured between two readings
        details = read_details(listed[0].run)
    right = width // 3
    left = width - right - 2
    lines += summary(details.status, runs.settings.get(details.status.name, ""), width)
    if details.returns or details.scalars:
        curve = _titled("return", returns([charts.Curve(details.returns, "green", 2)], left, 16), left)
        lines += _beside(curve, _titled("losses", losses(details.scalars, right, 16), right), left)
    busy = _titled("time" if details.status.time_split else "load", load(details, right, 16), right)
    lines += _beside(_titled("processes", processes(details, left), left), busy, left)
    lines += _titled(f"output of {details.output_of}", output(details, 8), width) if details.output_of else []
    lines = [fitted(line, width) for line in lines]
    for line in lines:
        line.rstrip()
    whole = Text("\n").join(lines)
    whole.plain = whole.plain.translate(_ASCII) if ascii_only else whole.plain
    return whole
