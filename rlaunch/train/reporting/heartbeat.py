"""Tells the supervisor that a program is making progress, and on what it spends its time."""

import time
from collections import defaultdict
from contextlib import suppress

from rlaunch.runs.records import Heartbeat
from rlaunch.runs.rundir import RunDir

INTERVAL_SECONDS = 0.5


class Heart:
    def __init__(self, run: RunDir, name: str, device: str | None) -> None:
        self._file, self._device = run.heartbeat(name), device
        self.seconds: dict[str, float] = defaultdict(float)
        self._count = 0
        self._mark, self._next_write = time.perf_counter(), 0.0

    def add(self, activity: str, seconds: float) -> None:
        """Time that overlaps other time, as in another thread."""
        self.seconds[activity] += seconds

    def beat(self, activity: str | None = None) -> None:
        """Count the time since the last call as `activity`."""
        now = time.perf_counter()
        if activity:
            self.seconds[activity] += now - self._mark
        self._mark = now
        if now >= self._next_write:
            self._next_write, self._count = now + INTERVAL_SECONDS, self._count + 1
            with suppress(OSError):  # the keeper reports a full disk
                self._file.write(Heartbeat(self._count, dict(self.seconds), self._device))
