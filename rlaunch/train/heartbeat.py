"""Tells the supervisor, and whoever reads the output, that a program is making progress and how it spends its time."""

import time
from collections import defaultdict
from contextlib import suppress

from rlaunch.runs.records import Heartbeat, Progress
from rlaunch.runs.rundir import RunDir

INTERVAL_SECONDS = 0.5
FIRST_LINE_SECONDS, LINE_SECONDS = 2.0, 10.0
LINE_COLUMNS = 79  # a line that wraps is hard to read in a pane


def progress_line(progress: Progress, spent: dict[str, float]) -> str:
    """The run's progress, and the largest shares of this process's time since its last line."""
    score = "none yet" if progress.mean_return is None else f"{progress.mean_return:.2f}"
    line = f"step {progress.step:,}  {progress.steps_per_second:,.0f} steps/s  mean return {score}"
    total = sum(spent.values())
    largest_first = sorted(spent, key=lambda activity: -spent[activity])
    shares = [
        f"{activity} {spent[activity] / total:.0%}" for activity in largest_first if spent[activity] > total / 200
    ]
    while len(shares) > 1 and len(f"{line}  ({', '.join(shares)})") > LINE_COLUMNS:
        shares.pop()
    return f"{line}  ({', '.join(shares)})" if shares else line


class Heart:
    def __init__(self, run: RunDir, name: str, device: str | None) -> None:
        self._file, self._device = run.heartbeat(name), device
        self.seconds: dict[str, float] = defaultdict(float)
        self._count = 0
        self._mark, self._next_write = time.perf_counter(), 0.0
        self._progress, self._next_line = run.progress, self._mark + FIRST_LINE_SECONDS
        self._seconds_at_line: dict[str, float] = {}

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
            if now >= self._next_line:
                self._next_line = now + LINE_SECONDS
                self._print_line()

    def _print_line(self) -> None:
        before, self._seconds_at_line = self._seconds_at_line, dict(self.seconds)
        spent = {activity: seconds - before.get(activity, 0) for activity, seconds in self._seconds_at_line.items()}
        with suppress(OSError):  # the terminal may be gone, and the leader must still save
            print(progress_line(self._progress.read() or Progress(), spent), flush=True)
