"""Logs as plain lines that stay in the terminal's history or go down a pipe, and keys for a debugger."""

import os
import re
import select
import termios
import time
import tty
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from rlaunch.cli import output
from rlaunch.cli.subject import Subject, process_names
from rlaunch.runs.logs import LogReader
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live
from rlaunch.runs.transcript import Transcript

POLL_SECONDS = 0.2
LISTING_SECONDS = 2.0  # how often a sweep is asked for new runs
# In a file or pipe, a bar gets a line this often, and a prompt appears after the shorter time.
BAR_SECONDS = 5.0
PROMPT_SECONDS = 1.0
_BAR = re.compile(r"[\u2500-\u259f#=>. -]{10,}")


class Lines(NamedTuple):
    """What is new in one log."""

    prefix: str
    settled: list[str]
    unsettled: list[str]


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


def _has_keyboard() -> bool:
    """Whether input is a terminal that may be read now. A background job that reads it is suspended."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextmanager
def _single_keys() -> Iterator[None]:
    """Keys arrive without Enter and are not echoed. Ctrl-C still works."""
    before = termios.tcgetattr(0) if _has_keyboard() else None
    if before:
        tty.setcbreak(0, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal was closed
            if before and _has_keyboard():
                termios.tcsetattr(0, termios.TCSANOW, before)


def _await_input() -> bytes | None:
    """None if nothing came within a moment, and empty at the end of the input."""
    with _single_keys(), suppress(OSError):  # the mode is set each time, since a shell resets it after Ctrl-Z
        return os.read(0, 4096) if select.select([0], [], [], POLL_SECONDS)[0] else None
    return b""


class Follower:
    """Prints one process's output, or everyone's with names in front."""

    def __init__(self, source: RunDir | Subject, only: str | None, stream: TextIO, skip_existing: bool = False) -> None:
        self._subject = Subject.of(source) if isinstance(source, RunDir) else source
        self._only, self._stream = only, stream
        console = output.console(stderr=stream.isatty() and stream.fileno() == 2)
        can_redraw = stream.isatty() and not console.is_dumb_terminal
        self._printer = TerminalPrinter(console) if can_redraw else PipePrinter(stream)
        self._runs = self._subject.runs()
        self._logs = {path: (LogReader(path, skip_existing), Transcript()) for path, _ in self._labelled(self._runs)}
        self._label_width = 0
        self._input_has_ended = False

    def _names(self, run: RunDir) -> list[str]:
        return [self._only] if self._only else process_names(run)

    def _labelled(self, runs: list[RunDir]) -> Iterator[tuple[Path, str]]:
        for run in runs:
            for name in self._names(run):
                words = [run.path.name] * bool(self._subject.sweep) + [name] * (not self._only)
                yield run.log(name), " ".join(words)

    def _read(self, path: Path, finish: bool) -> tuple[list[str], list[str]]:
        reader, transcript = self._logs.setdefault(path, (LogReader(path), Transcript()))
        transcript.feed(fresh := reader.read())
        return transcript.take_all() if finish else transcript.take_settled(is_quiet=not fresh), transcript.unsettled()

    def _show(self, ended: list[RunDir], last_lines: int | None) -> None:
        labels, finished = dict(self._labelled(self._runs)), dict(self._labelled(ended))
        self._label_width = max([self._label_width, *map(len, labels.values())])
        news = {}
        for path, label in labels.items():
            settled, unsettled = self._read(path, finish=path in finished)
            settled = settled if last_lines is None else settled[max(len(settled) - last_lines, 0) :]
            news[str(path)] = Lines(label and f"{label:{self._label_width}} | ", settled, unsettled)
            if path in finished and settled:  # at once, so that a sweep's logs are never all in memory
                self._printer.print({str(path): news.pop(str(path))})
        self._printer.print(news)

    def show(self, last_lines: int | None = None, finish: bool = False) -> None:
        """Print what is new. With `finish`, progress bars are printed as they stand."""
        self._show(self._runs if finish else [], last_lines)

    def _debugger(self) -> Path | None:
        """The input of a process that waits at a debugger's prompt."""
        records = ((run, name, run.record(name).read()) for run in self._runs for name in self._names(run))
        return next((run.keyboard(name) for run, name, it in records if it and it.state == "debugging"), None)

    def pause(self, interactive: bool, can_quit: bool = False) -> bool:
        """Wait a moment. Whether the user asked to quit; at a debugger's prompt, every key is the debugger's."""
        if interactive and not self._input_has_ended and (debugger := self._debugger()):
            self._input_has_ended = (keys := _await_input()) == b""
            with suppress(OSError), open(os.open(debugger, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
                file.write(keys or b"")
        elif can_quit and self._stream.isatty() and _has_keyboard():  # in a pipeline, a pager may want the keys
            keys = _await_input() or b""
            return b"q" in keys or keys == b"Q"  # a capital also ends the sequence that F2 sends
        else:
            time.sleep(POLL_SECONDS)
        return False

    def follow(self, last_lines: int | None = None, interactive: bool = False) -> None:
        """Until every run has ended, or `q` is pressed."""
        known, may_gain_runs, next_listing = {run.path for run in self._runs}, True, 0.0
        try:
            with _single_keys() if self._stream.isatty() else nullcontext():
                while True:
                    if time.monotonic() >= next_listing:
                        may_gain_runs, next_listing = self._subject.may_gain_runs(), time.monotonic() + LISTING_SECONDS
                        self._runs += [run for run in self._subject.runs() if run.path not in known or is_live(run)]
                        self._runs = list({run.path: run for run in self._runs}.values())
                        known.update(run.path for run in self._runs)
                    ended = [run for run in self._runs if not is_live(run)]
                    self._show(ended, last_lines)
                    self._runs, last_lines = [run for run in self._runs if run not in ended], None
                    if not (self._runs or may_gain_runs) or self.pause(interactive, can_quit=True):
                        return
        finally:
            if isinstance(self._printer, TerminalPrinter):
                with suppress(OSError):
                    self._printer.close()
