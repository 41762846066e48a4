"""Printing logs whose last lines, such as progress bars, still change."""

import re
import time
from collections import defaultdict
from typing import NamedTuple, Protocol, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from rlaunch.cli import output

# In a file or pipe, a bar gets a line this often, and a prompt appears after the shorter time.
BAR_SECONDS = 5.0
PROMPT_SECONDS = 1.0
_BAR = re.compile(r"[\u2500-\u259f#=>. -]{10,}")


class Lines(NamedTuple):
    """What is new in one log."""

    prefix: str
    settled: list[str]
    unsettled: list[str]


class LogPrinter(Protocol):
    def print(self, logs: dict[str, Lines]) -> None: ...

    def close(self) -> None:
        """Leave the cursor on a new line."""


class TerminalPrinter:
    """Keeps every process's unsettled lines at the bottom, and redraws them there."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._drawn: list[str] = []

    def print(self, logs: dict[str, Lines]) -> None:
        settled = "".join(f"{log.prefix}{line}\n" for log in logs.values() for line in log.settled)
        width, height = self._console.size
        # The cursor can only be brought back over rows that neither wrap nor scroll away.
        rows = [_shortened(log.prefix + line, width - 1) for log in logs.values() for line in log.unsettled]
        rows = rows[-max(height - 1, 1) :]
        if settled or rows != self._drawn:
            erase = "\r" + "\x1b[A" * (len(self._drawn) - 1) + "\x1b[J" if self._drawn else ""
            self._console.file.write(erase + settled + "\n".join(rows))
            self._console.file.flush()
            self._drawn = rows

    def close(self) -> None:
        if self._drawn:
            self._console.line()
            self._drawn = []


def _shortened(line: str, width: int) -> str:
    """A bar is narrowed in proportion, which keeps the figures on both sides of it."""
    line = line.expandtabs().rstrip() + " " * line.endswith(" ")
    if (excess := cell_len(line) - width) > 0 and (bars := list(_BAR.finditer(line))):
        bar = max(bars, key=lambda match: len(match[0]))
        kept = max(len(bar[0]) - excess, 4)
        narrow = "".join(bar[0][index * (len(bar[0]) - 1) // (kept - 1)] for index in range(kept))
        line = line[: bar.start()] + narrow + line[bar.end() :]
    return set_cell_size(line, width) if cell_len(line) > width else line


class PipePrinter:
    """Nothing can be redrawn, so unsettled lines are printed now and then, if they have changed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._printed: dict[str, list[str]] = defaultdict(list)
        self._due: dict[str, float] = {}

    def _new_lines(self, key: str, log: Lines, now: float) -> list[str]:
        printed, lines = self._printed[key], []
        for line in log.settled:
            if not printed or printed.pop(0) != line:
                lines.append(line)
        if not log.unsettled:
            self._due.pop(key, None)
        elif key not in self._due or (log.settled and self._due[key] > now + PROMPT_SECONDS):
            self._due[key] = now + PROMPT_SECONDS
        elif now >= self._due[key] and log.unsettled != printed:
            lines += [line for index, line in enumerate(log.unsettled) if printed[index : index + 1] != [line]]
            self._printed[key], self._due[key] = list(log.unsettled), now + BAR_SECONDS
        return lines

    def print(self, logs: dict[str, Lines]) -> None:
        for key, log in logs.items():
            self._stream.write("".join(f"{log.prefix}{line}\n" for line in self._new_lines(key, log, time.monotonic())))
        self._stream.flush()

    def close(self) -> None:
        pass


def printer_for(stream: TextIO) -> LogPrinter:
    console = output.console(stderr=stream.isatty() and stream.fileno() == 2)
    return TerminalPrinter(console) if stream.isatty() and not console.is_dumb_terminal else PipePrinter(stream)
