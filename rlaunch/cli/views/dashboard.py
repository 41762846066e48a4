"""`rlaunch top`: the list of runs, the chosen one beneath it, and the keys."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rich.live import Live
from rich.text import Text

from rlaunch.cli import listing, output
from rlaunch.cli.views import charts, frame, run_sections
from rlaunch.cli.views import status as status_view
from rlaunch.cli.views.frame import Section
from rlaunch.common import keyboard
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus

REFRESH_SECONDS = 1.0
RESIZE_SECONDS = 0.25
MAX_BUSY_SHARE = 0.05  # of a core. A long list of runs is read less often
PIPED_SIZE = (100, 40)
_KEY = re.compile(rb"\x1b[\[O][ -?]*[@-~]|.", re.DOTALL)
_MOVES = {b"j": 1, b"\x1b[B": 1, b"\x1bOB": 1, b"k": -1, b"\x1b[A": -1, b"\x1bOA": -1, b"\x1b[6~": 10, b"\x1b[5~": -10}


class Listed(NamedTuple):
    run: RunDir
    status: RunStatus


def key_hints(hints: dict[str, str]) -> Text:
    return Text("   ").join(Text.assemble((key, "bold"), f": {does}") for key, does in hints.items())


class Dashboard:
    def __init__(self, runs: Callable[[], list[RunDir]]) -> None:
        self._runs, self.console = runs, output.console()
        self._listed: list[Listed] = []
        self._chosen: Path | None = None
        self._next_listing = 0.0

    def _list(self) -> None:
        if time.monotonic() >= self._next_listing:
            began = time.process_time()
            self._listed = [Listed(run, listing.status_or_damaged(run)) for run in self._runs()]
            self._listed.sort(key=lambda it: (it.status.state not in listing.LIVE_STATES, -it.status.started))
            self._next_listing = time.monotonic() + (time.process_time() - began) / MAX_BUSY_SHARE

    @property
    def _index(self) -> int:
        """The choice follows its run as the list changes."""
        return next((index for index, it in enumerate(self._listed) if it.run.path == self._chosen), 0)

    def _move(self, offset: int) -> None:
        if self._listed:
            self._chosen = self._listed[min(max(self._index + offset, 0), len(self._listed) - 1)].run.path

    def _runs_section(self, width: int, height: int) -> Section:
        index, rows = self._index, []
        first = min(max(index - height // 2, 0), len(self._listed) - height)
        for position, (_, status) in enumerate(self._listed[first : first + height], first):
            share, score = status.step / status.steps if status.steps else None, status.mean_return
            rows.append([
                Text(status.name[:32], "bold reverse" if position == index else ""),
                status_view.state_text(status.state),
                "" if share is None else charts.bar(share, width // 8, output.STATE_STYLES.get(status.state, "")),
                Text.assemble(charts.short(status.step), (" steps", "dim")) if status.step else "",
                "" if score is None else Text.assemble(("return ", "dim"), output.number(score)),
                Text(" ".join(status_view.description(status)), "dim"),
            ])  # fmt: skip
        lines = frame.columns(rows, numeric=(3,))
        for line in lines:
            line.rstrip()
        return Section(run_sections.title("runs"), lines, width, f"{index + 1} of {len(self._listed)}")

    def picture(self, width: int, height: int, keys: dict[str, str], is_among_panes: bool = False) -> Text:
        """Among panes it has tmux's borders for a box, and their output for its own."""
        self._list()
        if not self._listed:
            return Text(status_view.NO_RUNS)
        self._move(0)
        width, height = (width - 2, height) if is_among_panes else (width - frame.SIDE_COLUMNS, height - 1)
        width, bands = max(width, 20), []
        if len(self._listed) > 1:
            rows = min(len(self._listed), max(height // 6, height - 40, 1))
            bands, height = [[self._runs_section(width, rows)]], height - rows - 1
            keys = keys and keys | {"up/down": "choose a run"}
        run, status = self._listed[self._index]
        try:
            bands += run_sections.bands(run, status, width, height, with_output=not is_among_panes)
        except Exception as error:  # its curve or logs are damaged, and the other runs must stay in reach
            bands.append(
                [Section(Text(status.name, "bold"), [Text(f"Its files cannot be read: {error!r}", "red")], width)]
            )
        is_ascii = not self.console.encoding.startswith("utf")
        return frame.draw(bands, width, key_hints(keys), boxed=not is_among_panes, ascii_only=is_ascii)

    def print_once(self) -> None:
        size = (self.console.width, self.console.height - 1) if self.console.is_terminal else PIPED_SIZE
        self.picture(*size, keys={})  # CPU use is measured between two looks
        time.sleep(0.3)
        self.console.print(self.picture(*size, keys={}))

    def await_keys(self) -> list[bytes]:
        """No keys, if it is time to draw again."""
        size, deadline = self.console.size, time.monotonic() + REFRESH_SECONDS
        while time.monotonic() < deadline and self.console.size == size:
            if keys := keyboard.read_keys(RESIZE_SECONDS):
                return _KEY.findall(keys)
        return []

    def run_until_quit(self) -> RunDir | None:
        """Returns the run on which Enter was pressed, if that is how it ended."""
        with keyboard.unbuffered(), Live(console=self.console, screen=True, auto_refresh=False) as live:
            while True:
                live.update(self.picture(*self.console.size, keys={"q": "quit", "enter": "attach"}), refresh=True)
                for key in self.await_keys():
                    if keyboard.asks_to_quit(key):
                        return None
                    if key in (b"\n", b"\r") and self._listed:
                        return self._listed[self._index].run
                    self._move(_MOVES.get(key, 0))
