"""`rlaunch watch` in a terminal. The process that plays sends one picture for each request."""

import asyncio
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.color import Color
from rich.console import Group
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text
from textual.app import App, ComposeResult
from textual.widgets import Static

from rlaunch.cli import output
from rlaunch.common.children import tied
from rlaunch.common.errors import RunError, UserError
from rlaunch.machine.python import ERROR_LINES


def _segments(rows: list[Any]) -> Iterator[Segment]:
    if isinstance(rows[0], str):
        yield from (Segment(row + "\n") for row in rows)
        return
    for upper, lower in zip(rows[::2], rows[1::2], strict=True):
        for pair, cells in itertools.groupby(zip(upper, lower, strict=True)):
            colours = (Color.from_rgb(*pixel.to_bytes(3)) for pixel in pair)
            yield Segment("▀" * len(list(cells)), Style.from_color(*colours))
        yield Segment.line()


class Playback(App[None]):
    BINDINGS = [("q,Q,ctrl+c", "quit")]
    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen { overflow: hidden }"

    def __init__(self, player: subprocess.Popen[bytes], fps: float, in_colour: bool) -> None:
        super().__init__()
        self._player, self._fps, self._in_colour = player, fps, in_colour
        self.caption, self.has_run_out = "", False

    def compose(self) -> ComposeResult:
        yield Static("Loading the checkpoint. Press q to quit.")

    def on_mount(self) -> None:
        self.run_worker(self._play())

    async def _play(self) -> None:
        assert self._player.stdin and self._player.stdout
        answers, due = asyncio.StreamReader(limit=2**26), 0.0
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(answers), self._player.stdout)
        while True:
            request = [self.size.width, max(self.size.height - 1, 1), self._in_colour]
            try:
                self._player.stdin.write(json.dumps(request).encode() + b"\n")
                rows, self.caption = json.loads(await answers.readline())
            except (BrokenPipeError, ValueError):
                break
            caption = output.fitted(Text(self.caption), self.size.width)
            self.query_one(Static).update(Group(Segments(list(_segments(rows))), caption))
            due = max(due + 1 / self._fps, time.monotonic())
            await asyncio.sleep(due - time.monotonic())
        self.has_run_out = True
        self.exit()


def play_in_terminal(argv: list[str], environ: Mapping[str, str], fps: float) -> None:
    console = output.console()
    with (
        tempfile.TemporaryFile() as printed,
        tied(argv, env=environ, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed) as player,
    ):
        app = Playback(player, fps, in_colour=not console.no_color and console.encoding.startswith("utf"))
        app.run(mouse=False)
        if app.has_run_out and (status := player.wait()):
            printed.seek(0)
            text = "\n".join(printed.read().decode(errors="replace").strip().splitlines()[-ERROR_LINES:])
            raise (UserError if status == UserError.exit_status else RunError)(text.rpartition("error: ")[2])
    print(app.caption)
