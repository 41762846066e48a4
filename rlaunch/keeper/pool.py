"""Keeping a live supervisor on each process of one machine, and ending them all, whatever state the run is in."""

import os
import re
import signal
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from rlaunch.common.errors import RunError
from rlaunch.keeper import process_tree
from rlaunch.keeper.loader import start_supervisors
from rlaunch.keeper.stopping import OrderlyStop
from rlaunch.keeper.terminal import Pane
from rlaunch.runs.liveness import FROZEN_SECONDS, Identity, Stillness, last_beat, wait_while
from rlaunch.runs.logs import LogReader, last_error
from rlaunch.runs.records import ProcessRecord, TmuxRecord
from rlaunch.runs.rundir import RunDir

# A supervisor that dies this often before it writes its record cannot start at all.
MAX_FALSE_STARTS = 5
# For programs whose own `stop_timeout` can no longer be read.
STOP_SECONDS = 30.0


class PaneError(RunError):
    """The message completes "the run ended because ..."."""


def _stop_supervisors(run: RunDir, supervisors: Iterable[tuple[str, Identity]]) -> None:
    """Each takes as long as its program needs to save. One that is frozen is killed."""
    supervisors = set(supervisors)
    for _, supervisor in supervisors:
        supervisor.signal(signal.SIGINT, signal.SIGCONT)
    for name, supervisor in supervisors:
        if not wait_while(supervisor.is_alive, run.supervisor_heartbeat(name)):
            process_tree.terminate([supervisor], 0)


def stop_processes(
    run: RunDir, run_id: str | None, names: list[str] | None = None, starting: Mapping[str, Identity] | None = None
) -> list[Identity]:
    """Stop the supervisors of these processes or of all, then whatever they left. Returns what could not be killed."""

    def records() -> dict[str, ProcessRecord]:
        try:
            return {name: record for name, record in run.records().items() if names is None or name in names}
        except OSError:
            return {}

    def find() -> list[Identity]:
        return process_tree.find_programs(run_id, names, programs)

    def limit() -> float | None:
        return outcome.kill_after if (outcome := run.outcome.read()) else None

    _stop_supervisors(run, (starting or {}).items() | {(name, it.supervisor) for name, it in records().items()})
    programs = [record.program for record in records().values()]
    if not find():
        return []
    orphaned = {name: record for name, record in records().items() if record.program and record.program.is_alive()}
    timeouts = (spec.stop_timeout for name in records() if (spec := run.spec(name).read()))
    killed_after = OrderlyStop(find, max(timeouts, default=STOP_SECONDS)).run(limit)
    for name, record in orphaned.items() if killed_after is not None else ():
        record.killed_after = killed_after
        with suppress(OSError):
            run.record(name).write(record)
    return find()


def _is_abandoned_socket(path: Path) -> bool:
    """A record could name any file, so only what one of our own tmux servers has left behind qualifies."""
    if not re.fullmatch(r"rlaunch-[0-9a-f]{16}", path.name) or not path.is_socket():
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) != 0


def close_tmux(tmux: TmuxRecord) -> None:
    """By signals, since the server may be frozen."""
    if tmux.server.is_alive():
        panes = process_tree.children_of(tmux.server)
        process_tree.terminate([tmux.server], 2)
        process_tree.wait_until_gone(panes, 2)
    with suppress(OSError):
        if _is_abandoned_socket(Path(tmux.socket)):
            os.unlink(tmux.socket)


class SupervisorPool:
    """Supervisors with no pane. A mode changes only how they start, so all modes behave alike."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._run_id = run, run.manifest().id
        self.started: dict[str, Identity] = {}
        self._silences: dict[str, Stillness] = defaultdict(Stillness)
        self._false_starts: dict[str, int] = defaultdict(int)

    def _open_panes(self, names: list[str]) -> dict[str, Pane | None]:
        return dict.fromkeys(names)

    def _start(self, names: list[str]) -> dict[str, Identity]:
        panes = self._open_panes(names)
        return start_supervisors(self._run, panes, [name for name in panes if name not in self.started])

    def _needs_supervisor(self, name: str, record: ProcessRecord | None) -> bool:
        recorded = record.supervisor if record else None
        supervisor = next((one for one in (recorded, self.started.get(name)) if one and one.is_alive()), None)
        if supervisor:
            silence = self._silences[name].observe((supervisor, last_beat(self._run.supervisor_heartbeat(name))))
            if silence > FROZEN_SECONDS * (1 if supervisor == recorded else 4):  # a loader has torch to import
                supervisor.signal(signal.SIGKILL)
            return False
        false_start = name in self.started and self.started[name] != recorded
        self._false_starts[name] = self._false_starts[name] + 1 if false_start else 0
        if self._false_starts[name] >= MAX_FALSE_STARTS:
            error = last_error(LogReader(self._run.keeper_log).read())
            self._run.end("failed", f"the supervisor of {name} cannot start", error or None)
        return True

    def replace_missing(self, records: dict[str, ProcessRecord | None]) -> None:
        missing = [name for name, record in records.items() if self._needs_supervisor(name, record)]
        if missing and not self._run.outcome.exists():
            self.started |= self._start(missing)

    def dismiss(self) -> None:
        stop_processes(self._run, self._run_id, starting=self.started)
