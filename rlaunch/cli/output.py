"""Printing. Users' text stays text: markup is off, and control characters never reach the terminal."""

import json
import math
import sys
from collections.abc import Iterable
from functools import cache
from typing import IO, Any, NoReturn, TextIO, cast

import msgspec
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from rlaunch.common.printable import printable

STATE_STYLES = {
    "running": "green", "finished": "blue", "failed": "bold red", "stalled": "bold yellow",
    "debugging": "bold magenta", "restarting": "yellow", "stopped": "dim",
    "starting": "cyan", "queued": "cyan", "elsewhere": "green", "unreachable": "yellow", "damaged": "bold red",
    "ok": "green", "warn": "yellow", "fail": "bold red",
}  # fmt: skip


class _PrintableStream:
    """A standard stream that drops control characters. The console writes past it, and does the same itself."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(printable(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.unfiltered.writelines(map(printable, lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def guard_streams() -> None:
    """From here on, `print` is safe for any text."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.stdout, sys.stderr = (cast(TextIO, _PrintableStream(stream)) for stream in (sys.stdout, sys.stderr))


class PrintableConsole(Console):
    """Sends its own colours and cursor moves, and no control character from the text that it is given."""

    @property
    def file(self) -> IO[str]:
        file = super().file
        return getattr(file, "unfiltered", file)

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        self._file = new_file

    def render(self, *arguments: Any, **keywords: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **keywords):
            is_safe = segment.control or segment.text.isprintable()
            yield segment if is_safe else Segment(printable(segment.text), segment.style)


@cache
def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return PrintableConsole(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def table(*headers: str, numeric: tuple[str, ...] = ()) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        result.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return result


def fitted(line: Text, width: int) -> Text:
    """Exactly one row of this width, without control characters."""
    line = line.copy()
    if not line.plain.isprintable():
        line.plain = printable(line.plain).replace("\n", " ").expandtabs()
    line.truncate(max(width, 0), overflow="ellipsis" if width > 0 else "crop", pad=True)
    return Text().append_text(line)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so they become null."""
    print(json.dumps(_finite(msgspec.to_builtins(value)), indent=2, allow_nan=False))


def note(message: str) -> None:
    console(stderr=True).print(message, style="yellow", soft_wrap=True)


def fail(message: str, status: int) -> NoReturn:
    if "--json" in sys.argv:
        print_json({"error": message})
    console(stderr=True).print(f"error: {message}", style="red", soft_wrap=True)
    sys.exit(status)


def duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else "NaN" if math.isnan(value) else f"{value:,.{digits}f}"
