"""`rlaunch top`."""

import os
import select
import sys
import termios
import time
import tty

import psutil
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from rlaunch.cli import output
from rlaunch.cli.views import curves
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import RunError
from rlaunch.machine.gpus import gpu_usage
from rlaunch.runs import home, metrics
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus, read_status

REFRESH_SECONDS = 2.0
CURVE_POINTS = 100
MAX_RUN_ROWS = 4
MIN_CURVE_ROWS = 8
_MOVES = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1}


def _line(text: str | Text, style: str = "") -> Text:
    line = Text(text, style) if isinstance(text, str) else text
    line.no_wrap, line.overflow = True, "ellipsis"
    return line


class Dashboard:
    def __init__(self, run: RunDir | None, can_quit: bool = True) -> None:
        self._run, self._can_quit = run, can_quit
        self._console = output.console()
        self._selected = 0
        self._programs: dict[int, psutil.Process] = {}

    def _usage(self, pid: int | None) -> tuple[str, str]:
        try:
            if pid:
                program = self._programs.setdefault(pid, psutil.Process(pid))
                return f"{program.cpu_percent():.0f}%", f"{program.memory_info().rss / 2**20:,.0f}M"
        except psutil.Error:
            pass
        return "-", "-"

    def _process_table(self, processes: list[ProcessStatus], rows: int) -> list[RenderableType]:
        numeric = ("pid", "cpu", "memory", "restarts")
        listing = output.table("process", "state", *numeric, "device", numeric=numeric)
        shown = processes
        if len(processes) > rows:
            shown = sorted(processes, key=lambda p: p.state == "running" and not p.restarts)[: max(rows - 1, 0)]
        for p in shown:
            place = " ".join(filter(None, (p.node, p.device)))
            cells = (str(p.pid or "-"), *self._usage(None if p.node else p.pid), str(p.restarts), place)
            listing.add_row(_line(p.name[:24]), status_view.state_text(p.state), *cells)
        hidden = len(processes) - len(shown)
        return [listing, *[_line(f"and {hidden} more: see `rlaunch status`", "dim")] * bool(hidden)]

    def _details(self, run: RunDir, status: RunStatus, width: int, height: int) -> list[RenderableType]:
        title = status_view.headline(status) + f"   {status.tensorboard or ''}"
        head = [_line(title), _line(status_view.progress_line(status))]
        usage = [] if status.has_ended or status.job else gpu_usage()
        if status.time_split or usage:
            head.append(_line("  ".join([status_view.time_split_line(status.time_split or {}), *usage]).strip(), "dim"))
        trouble = status_view.latest_trouble(status)
        foot = [_line(f"latest error: {trouble}", "red")] if trouble else []
        foot += [_line(line, "yellow") for line in status_view.advice(status)[:1]]
        free = height - len(head) - len(foot) - 1
        manifest = run.manifest()
        has_curve = (manifest.built_in or manifest.return_tag) and free > MIN_CURVE_ROWS + 1
        process_rows = min(len(status.processes), free - (MIN_CURVE_ROWS if has_curve else 0))
        picture = []
        if has_curve:
            rows = metrics.read_sample(run, CURVE_POINTS)
            curve = [(row.step, row.mean_return) for row in rows if row.mean_return is not None]
            picture = [curves.draw(self._console, {"": curve}, width, min(free - process_rows, 24))]
        return [*head, *picture, *self._process_table(status.processes, process_rows), *foot]

    def _listed(self) -> list[tuple[RunDir, RunStatus]]:
        listed = []
        for run in [self._run] if self._run else home.all_runs():
            try:
                listed.append((run, read_status(run)))
            except RunError:
                continue
        return sorted(listed, key=lambda pair: pair[1].has_ended)

    def render(self, width: int, height: int) -> RenderableType:
        listed = self._listed()
        if not listed:
            return Text("There are no runs yet. Start one with `rlaunch up PROFILE`.")
        self._selected %= len(listed)
        run, status = listed[self._selected]
        parts, keys = [], ["q: quit"] * self._can_quit
        if len(listed) > 1:
            count = max(MAX_RUN_ROWS, height - 28)
            first = max(0, self._selected - count + 1)
            shown = [other for _, other in listed[first : first + count]]
            parts, height = [status_view.runs_table(shown, marked=status.name), ""], height - len(shown) - 2
            keys.append(f"up/down: choose among {len(listed)} runs")
        footer = [_line("   ".join(keys), "dim")] if keys and self._console.is_terminal else []
        return Group(*parts, *self._details(run, status, width, height - len(footer)), *footer)

    def print_once(self) -> None:
        self._can_quit, size = False, (min(self._console.width, 100), 40)
        self.render(*size)  # CPU use is measured between two looks
        time.sleep(0.3)
        self._console.print(self.render(*size))

    def run_until_quit(self) -> None:
        modes = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin)
            with Live(console=self._console, screen=True, auto_refresh=False) as live:
                while True:
                    size = self._console.size
                    live.update(self.render(*size), refresh=True)
                    key = self._await_key(size)
                    if key == b"" or (key == b"q" and self._can_quit):
                        return
                    self._selected += _MOVES.get(key or b"", 0)
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, modes)

    def _await_key(self, size: tuple[int, int]) -> bytes | None:
        """None when it is time to draw again."""
        for _ in range(8):
            if select.select([sys.stdin], [], [], REFRESH_SECONDS / 8)[0]:
                return os.read(sys.stdin.fileno(), 8)
            if self._console.size != size:
                break
        return None
