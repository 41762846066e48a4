"""Whether one start of a program has become ready, and whether it still makes progress."""

import os
import time

import psutil

from rlaunch.keeper.liveness import Stillness, modified
from rlaunch.keeper.process_tree import child_pids
from rlaunch.keeper.terminal import Terminal
from rlaunch.machine.ports import has_listener
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

# With no condition to wait for, a program is ready once its imports are likely over:
# it and all that it started have been asleep for a moment, or it has kept busy for some seconds without dying.
SETTLED_ASLEEP_SECONDS = 0.02
SETTLED_BUSY_SECONDS = 5.0


class ReadinessProbe:
    def __init__(self, run: RunDir, process: Process, terminal: Terminal, pid: int) -> None:
        self._run, self._process, self._terminal = run, process, terminal
        self._program = psutil.Process(pid)
        self._started = time.monotonic()
        self._asleep, self._idle = Stillness(), Stillness()
        self._ready = False

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def _cpu_seconds(self) -> float:
        try:
            return sum(self._program.cpu_times()[:4])
        except psutil.Error:
            return time.monotonic()

    def _sleep_state(self) -> object:
        """A value that stays the same while the program and its descendants sleep."""
        family = [self._program]
        if child_pids(self._program.pid) != []:
            family += self._program.children(recursive=True)
        if any(member.status() not in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE) for member in family):
            return object()
        return [(member.pid, member.cpu_times()) for member in family]

    def _has_settled(self) -> bool:
        try:
            asleep_for = self._asleep.observe(self._sleep_state())
        except psutil.Error:
            return False
        return asleep_for >= SETTLED_ASLEEP_SECONDS or self.age >= SETTLED_BUSY_SECONDS

    def unmet_conditions(self) -> list[str]:
        ready, process = self._process.ready, self._process
        conditions = {}
        if ready.port:
            conditions[f"listen on port {ready.port}"] = has_listener(ready.port)
        if ready.output:
            conditions[f"print '{ready.output}'"] = self._terminal.saw_awaited_output
        if ready.file:
            conditions[f"make {ready.file}"] = os.path.exists(os.path.join(process.cwd, ready.file))
        if ready.heartbeat:
            conditions["begin its work"] = self._run.heartbeat(process.name).path.exists()
        if ready.exit:
            conditions["exit"] = False
        if not conditions:
            conditions["settle"] = process.full_screen or self._has_settled()
        return [condition for condition, met in conditions.items() if not met]

    def is_ready(self) -> bool:
        self._ready = self._ready or not self.unmet_conditions()
        return self._ready

    def idle_seconds(self) -> float:
        """Time without progress. Using the CPU is progress until the first heartbeat; so is debugging."""
        signs: object
        if self._terminal.is_at_debugger_prompt:
            signs = object()
        elif not self._ready:
            signs = self._cpu_seconds()
        elif self._process.ready.heartbeat:
            signs = modified(self._run.heartbeat(self._process.name).path)
        else:
            signs = modified(self._run.progress.path)
        return self._idle.observe(signs)
