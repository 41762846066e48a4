"""One run on the dashboard: its sections, and how they share the screen."""

import math
import re
from collections import Counter, defaultdict

import psutil
from rich.text import Text

from rlaunch.cli.output import STATE_STYLES, duration, number
from rlaunch.cli.views import charts, frame, usage
from rlaunch.cli.views import status as status_view
from rlaunch.cli.views.frame import DIVIDER_COLUMNS, Section
from rlaunch.curves.sampling import sample_tag
from rlaunch.curves.store import Store
from rlaunch.machine.gpus import gpu_usage
from rlaunch.runs import logs, metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus

ACCENT = "cyan"
CURVE_POINTS, SCALAR_POINTS = 300, 120
MIN_CURVE_ROWS, MAX_CURVE_ROWS = 5, 26
MIN_SPLIT_COLUMNS = 64  # a narrower band holds only its left section
_FIRST_SCALARS = [re.compile(words, re.IGNORECASE) for words in ("loss", "entropy", "kl|norm|variance")]
_NOT_LISTED = re.compile(r"max_entropy|first_return.*")  # constants that `doctor` compares with


def title(text: str) -> Text:
    return Text(text, f"bold {ACCENT}")


def _figures(figures: dict[str, str]) -> Text:
    return Text("   ").join(Text.assemble((f"{name} ", "dim"), (value, "bold")) for name, value in figures.items())


def _progress_bar(status: RunStatus, goal: int, width: int) -> Text:
    share = min(status.step / goal, 1)
    text = Text.assemble((f" {math.floor(100 * share):3}%", "bold"))
    text.append(f"  {charts.short(status.step)} of {charts.short(goal)} steps")
    if status.seconds_left is not None:
        text.append(f"  {duration(status.seconds_left)} left")
    return charts.bar(share, max(width - text.cell_len, 0), STATE_STYLES.get(status.state, ACCENT)) + text


def summary(status: RunStatus, width: int) -> Section:
    figures = {}
    if status.step or status.mean_return is not None:
        figures = {"return": number(status.mean_return)} | ({} if status.steps else {"step": f"{status.step:,}"})
        figures |= {} if status.has_ended else {"steps/s": f"{status.steps_per_second:,.0f}"}
        figures |= {"episodes": f"{status.episodes:,}"} if status.episodes else {}
        figures |= {"time": duration(status.seconds)}
    lines = [_progress_bar(status, status.steps, width)] if status.steps else []
    lines += [_figures(figures)] if figures else []
    if cause := status_view.cause(status):
        lines.append(Text(cause, "red" if status.state in ("failed", "damaged") else ""))
    elif trouble := status_view.latest_trouble(status):
        lines.append(Text(f"latest error: {trouble}", "red"))
    lines += [Text(line, "magenta") for line in status_view.advice(status)[:1]]
    state = Text(f"● {status.state}", STATE_STYLES.get(status.state, ""))
    heading = Text.assemble((status.name, "bold"), " ", state)
    facts = [fact for fact in (status.tensorboard, *status_view.description(status)) if fact]
    while facts and heading.cell_len + len(" · ".join(facts)) + 6 > width:
        facts.pop()
    return Section(heading, lines or [Text(status.dir, "dim")], width, " · ".join(facts))


def _scalar_names(scalars: dict[str, float]) -> list[str]:
    """Losses first. Shares of dropped gradients and their like are left out while they are 0."""
    names = [
        name for name, value in scalars.items() if not _NOT_LISTED.fullmatch(name) and (value or "share" not in name)
    ]
    return sorted(names, key=lambda name: [not pattern.search(name.rpartition("/")[2]) for pattern in _FIRST_SCALARS])


def _scalar_curves(run: RunDir, history: list[Progress], names: list[str]) -> list[charts.Points]:
    """A script's are in its store, and an agent's in the rows of its curve."""
    if index := (store := Store(run)).read_index():
        return [sample_tag(store, index, name, SCALAR_POINTS) for name in names]
    return [[(row.step, row.scalars[name]) for row in history if name in row.scalars] for name in names]


def _losses(run: RunDir, latest: dict[str, float], history: list[Progress], width: int, height: int) -> Section:
    """A line for each scalar, or a small curve for each where there is room."""
    names = _scalar_names(latest)
    has_curves = height >= 4 * min(len(names), 4)
    names = names[: height // 4 if has_curves else height]
    endings = Counter(name.rpartition("/")[2] for name in names)
    labels = [name if endings[ending := name.rpartition("/")[2]] > 1 else ending for name in names]
    label_width = min(max(map(len, labels)), width - 16)
    lines = []
    for name, label, points in zip(names, labels, _scalar_curves(run, history, names), strict=True):
        value = Text(f"{charts.short(latest[name]):>8}", "bold")
        if has_curves:
            lines.append(frame.fitted(Text(label), width - 8) + value)
            lines += [Text(row, "magenta") for row in charts.line(points, width, height // len(names) - 1)]
        else:
            spark = Text(" " + charts.sparkline(points, width - label_width - 10), "magenta")
            lines.append(Text.assemble(frame.fitted(Text(label), label_width), " ", value, spark))
    return Section(title("losses"), lines[:height], width)


def _curve(points: charts.Points, width: int, height: int) -> Section:
    if drawn := charts.finite(points):
        best = f"best {number(max(value for _, value in drawn))}"
        return Section(title("return"), charts.curve(drawn, width, height, "green"), width, best)
    waiting = Text("The curve starts when an episode has ended.".center(width), "dim")
    return Section(title("return"), [waiting if row == height // 2 else Text() for row in range(height)], width)


def _processes(status: RunStatus, width: int, height: int) -> Section:
    shown = status.processes
    if len(shown) > height:
        shown = sorted(shown, key=lambda p: p.state == "running" and not p.restarts)[:height]
    is_here = status.state != "elsewhere"
    used = usage.measure([p.pid for p in shown if p.pid and not p.node and is_here])

    def cells(process: ProcessStatus) -> list[str | Text]:
        own = used.get(process.pid or 0)
        return [
            process.name[:24],
            status_view.state_text(process.state),
            charts.bar(own.cores, 20, ACCENT) if own and width >= 80 else "",
            Text.assemble(f"{own.cores:4.0%}", (" cpu", "dim")) if own else "",
            f"{own.memory_bytes / 2**20:,.0f} MiB" if own else "",
            Text(f"{process.restarts} restart{'s' * (process.restarts > 1)}", "red") if process.restarts else "",
            Text(" ".join(filter(None, (process.node, process.device if process.device != "cpu" else None)))),
            Text(f"pid {process.pid}", "dim") if process.pid and width >= 64 else "",
        ]

    hidden = len(status.processes) - len(shown)
    lines = frame.columns([cells(process) for process in shown], numeric=(3, 4))
    return Section(title("processes"), lines, width, f"and {hidden} more" if hidden else "")


def _load(status: RunStatus, gpus: list[str], width: int, height: int) -> Section:
    """Where the workers' time goes, and then how busy the machine is."""
    shares = dict(status.time_split or {})
    if _runs_here(status):
        shares |= {"machine cpu": psutil.cpu_percent() / 100, "machine ram": psutil.virtual_memory().percent / 100}
    lines = [
        Text.assemble(f"{name:12}", charts.bar(share, width - 17, "blue"), (f"{share:5.0%}", "bold"))
        for name, share in shares.items()
    ]
    gpus = gpus[: max(height - 2, 1)]
    return Section(
        title("time" if status.time_split else "load"), [*lines[: height - len(gpus)], *map(Text, gpus)], width
    )


def _runs_here(status: RunStatus) -> bool:
    return any(process.pid and not process.node for process in status.processes) and status.state != "elsewhere"


def _output(run: RunDir, status: RunStatus, width: int, height: int) -> Section:
    """The last lines of the first processes, those in trouble before the others."""
    needed = sorted((p for p in status.processes if not p.optional), key=lambda p: not p.cause)
    tails = {p.name: logs.tail(run.log(p.name))[-height:] for p in needed[: max(height // 2, 1)]}
    counts: dict[str, int] = defaultdict(int)
    for _, name in sorted((age, name) for name, lines in tails.items() for age in range(len(lines)))[:height]:
        counts[name] += 1
    several = len(tails) > 1
    rows = [
        (Text(name * several, "dim"), line) for name in tails if counts[name] for line in tails[name][-counts[name] :]
    ]
    lines = frame.columns(rows, numeric=()) or [Text("Nothing has been printed yet.", "dim")]
    for line in lines:
        line.rstrip()
    return Section(title("output"), lines + [Text()] * (height - len(lines)), width, "" if several else "".join(tails))


def _halves(width: int) -> tuple[int, int]:
    right = min(max(width // 3, 30), 60)
    return (width - right - DIVIDER_COLUMNS, right) if width >= MIN_SPLIT_COLUMNS else (width, 0)


def bands(run: RunDir, status: RunStatus, width: int, height: int, with_output: bool) -> list[list[Section]]:
    """The run in at most `height` rows, which include one for each band's titles."""
    head = summary(status, width)
    free = height - 1 - len(head.lines)
    if not status.processes:
        return [[head]]
    history, latest = metrics.read_sample(run, CURVE_POINTS), (run.progress.read() or Progress()).scalars
    points = [(row.step, row.mean_return) for row in history if row.mean_return is not None]
    has_curve = bool(points or _scalar_names(latest) or status.time_split) and free > MIN_CURVE_ROWS
    gpus = gpu_usage() if _runs_here(status) else []

    spare = free - (MIN_CURVE_ROWS + 1) * has_curve
    load_rows = len(status.time_split or {}) + len(gpus) + 2 * _runs_here(status)
    process_rows = min(max(len(status.processes), load_rows), max(free // (5 if has_curve else 3), 4), spare - 1)
    spare -= process_rows + 1 if process_rows > 0 else 0
    output_rows = min(max(free // 6, 2), spare - 1) * with_output if has_curve else spare - 1
    spare -= output_rows + 1 if output_rows > 0 else 0
    curve_rows = MIN_CURVE_ROWS + spare
    if output_rows > 0 and curve_rows > MAX_CURVE_ROWS:
        curve_rows, output_rows = MAX_CURVE_ROWS, output_rows + curve_rows - MAX_CURVE_ROWS

    (left, right), result = _halves(width), [[head]]
    if has_curve and right and _scalar_names(latest):
        result.append([_curve(points, left, curve_rows), _losses(run, latest, history, right, curve_rows)])
    elif has_curve:
        result.append([_curve(points, width, curve_rows)])
    if process_rows > 0 and right and load_rows:
        result.append([_processes(status, left, process_rows), _load(status, gpus, right, process_rows)])
    elif process_rows > 0:
        result.append([_processes(status, width, process_rows)])
    if output_rows > 0:
        result.append([_output(run, status, width, output_rows)])
    return result
