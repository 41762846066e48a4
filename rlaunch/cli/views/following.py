"""Following logs, and passing keys to a debugger, where there is no pane."""

import os
import select
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TextIO

from rlaunch.cli.subject import Subject, process_names
from rlaunch.cli.views.log_printers import Lines, printer_for
from rlaunch.common import keyboard
from rlaunch.runs.logs import LogReader
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live
from rlaunch.runs.transcript import Transcript

POLL_SECONDS = 0.2
LISTING_SECONDS = 2.0  # how often a sweep is asked for new runs


class Follower:
    """Prints one process's output, or everyone's with names in front."""

    def __init__(self, source: RunDir | Subject, only: str | None, stream: TextIO, skip_existing: bool = False) -> None:
        self._subject = Subject.of(source) if isinstance(source, RunDir) else source
        self._only, self._stream, self._printer = only, stream, printer_for(stream)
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

    def _pass_keys(self, debugger: Path) -> None:
        with keyboard.unbuffered():  # the program's own terminal echoes them
            if not select.select([0], [], [], POLL_SECONDS)[0]:
                return
            keys = os.read(0, 4096)
        self._input_has_ended = not keys
        with suppress(OSError), open(os.open(debugger, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
            file.write(keys)

    def pause(self, interactive: bool, can_quit: bool = False) -> bool:
        """Wait a moment. Whether the user asked to quit; at a debugger's prompt, every key is the debugger's."""
        if interactive and not self._input_has_ended and (debugger := self._debugger()):
            self._pass_keys(debugger)
        elif can_quit:
            return keyboard.asks_to_quit(keyboard.read_keys(POLL_SECONDS))
        else:
            time.sleep(POLL_SECONDS)
        return False

    def follow(self, last_lines: int | None = None, interactive: bool = False) -> None:
        """Until every run has ended, or `q` is pressed."""
        known, may_gain_runs, next_listing = {run.path for run in self._runs}, True, 0.0
        try:
            with keyboard.unbuffered() if self._stream.isatty() else nullcontext():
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
            with suppress(OSError):
                self._printer.close()
