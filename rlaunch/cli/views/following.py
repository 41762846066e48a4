"""Following a run's logs, and passing typed lines to a debugger, where there is no pane."""

import os
import select
import sys
import time
from contextlib import suppress
from typing import TextIO

from rlaunch.common.errors import UserError, suggest
from rlaunch.runs import home
from rlaunch.runs.logs import LogReader, plain
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


def check_process(run: RunDir, name: str) -> str:
    names = [member.name for member in run.manifest().members]
    if name not in names and not (name.replace("-", "_").isidentifier() and os.path.exists(run.log(name))):
        raise UserError(f"{run.path.name} has no process named '{name}'. {suggest(name, names)}")
    return name


def choose_run_and_process(run: str | None, process: str | None) -> tuple[RunDir, str | None]:
    """A lone argument that names no run may name a process of the only run that fits."""
    try:
        chosen = home.choose_run(run, prefer=is_live)
    except UserError as error:
        if run is None or process is not None:
            raise
        try:
            return choose_run_and_process(None, run)
        except UserError:
            raise error from None
    return chosen, process and check_process(chosen, process)


class Follower:
    """Prints one process's output, or everyone's with names in front."""

    def __init__(self, run: RunDir, only: str | None, stream: TextIO, skip_existing: bool = False) -> None:
        self._run, self._only, self._stream = run, only, stream
        self._readers = {name: LogReader(run.log(name), skip_existing) for name in self._names()}
        self._unfinished: dict[str, bytes] = {}
        self._reads_keys = True

    def _names(self) -> list[str]:
        return [self._only] if self._only else [member.name for member in self._run.manifest().members]

    def show(self, last_lines: int | None = None, finish: bool = False) -> None:
        names = self._names()
        width = max(map(len, names))
        for name in names:
            fresh = self._readers.setdefault(name, LogReader(self._run.log(name))).read()
            *lines, rest = (self._unfinished.pop(name, b"") + fresh).split(b"\n")
            if rest and fresh and not finish:
                self._unfinished[name] = rest  # a prompt, if no more has come by the next call
            elif rest:
                lines.append(rest)
            prefix = "" if self._only else f"{name:{width}} | "
            shown = lines if last_lines is None else lines[max(len(lines) - last_lines, 0) :]
            self._stream.writelines(f"{prefix}{plain(line)}\n" for line in shown)
        self._stream.flush()

    def _listener(self) -> str | None:
        records = ((name, self._run.record(name).read()) for name in self._names())
        return next((name for name, record in records if record and record.state == "debugging"), None)

    def pause(self, interactive: bool) -> None:
        """Standard input is read only for a debugger, since a background job that reads it is suspended."""
        listener = self._listener() if interactive and self._reads_keys else None
        if listener is None:
            time.sleep(0.2)
        elif select.select([sys.stdin], [], [], 0.2)[0]:
            keys = os.read(sys.stdin.fileno(), 4096)
            self._reads_keys = bool(keys)
            with suppress(OSError):
                pipe = os.open(self._run.keyboard(listener), os.O_WRONLY | os.O_NONBLOCK)
                with open(pipe, "wb") as file:
                    file.write(keys)

    def follow(self, interactive: bool = False) -> None:
        while is_live(self._run):
            self.show()
            self.pause(interactive)
        self.show(finish=True)
