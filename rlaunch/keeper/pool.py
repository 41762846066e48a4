"""Keeping a live supervisor on each process of one machine."""

import signal
from collections import defaultdict

from rlaunch.keeper.backend import Backend
from rlaunch.keeper.clearing import shut_down
from rlaunch.keeper.liveness import FROZEN_SECONDS, Stillness, modified
from rlaunch.runs.identity import Identity
from rlaunch.runs.logs import LogReader, last_error
from rlaunch.runs.records import END_STATES, ProcessRecord
from rlaunch.runs.rundir import RunDir

# A supervisor that dies this often before it writes its record cannot start at all.
MAX_FALSE_STARTS = 5


class SupervisorPool:
    def __init__(self, run: RunDir, backend: Backend) -> None:
        self._run, self._backend, self._run_id = run, backend, run.manifest().id
        self.started: dict[str, Identity] = {}
        self._pulses: dict[str, Stillness] = defaultdict(Stillness)
        self._false_starts: dict[str, int] = defaultdict(int)

    def _needs_supervisor(self, name: str, record: ProcessRecord | None) -> bool:
        if record and record.state in END_STATES:
            return False
        recorded = record.supervisor if record else None
        supervisor = next((s for s in (recorded, self.started.get(name)) if s and s.is_alive()), None)
        if supervisor:
            still = self._pulses[name].observe((supervisor, modified(self._run.pulse(name))))
            if still > FROZEN_SECONDS * (1 if supervisor == recorded else 4):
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
        if self._backend.was_closed():
            self._run.end("stopped", "its tmux session was closed")
        if missing and not self._run.outcome.exists():
            self.started |= self._backend.start(missing)

    def dismiss(self) -> None:
        shut_down(self._run, self._run_id, self.started.values())
        self._backend.close()
