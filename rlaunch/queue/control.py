"""Making, starting, stopping and ending a sweep."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rlaunch.common.errors import UserError
from rlaunch.launch.shutdown import stop_run
from rlaunch.queue import census, sweep, sweep_control
from rlaunch.queue.store import QueueDir
from rlaunch.queue.sweep import Attempt, SweepDir
from rlaunch.queue.sweep_control import stop as stop
from rlaunch.runs.rundir import RunDir


@dataclass
class Withdrawn:
    cancelled: list[RunDir] = field(default_factory=list)
    sweeps: list[tuple[SweepDir, Attempt | None]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def finish(self, tell: Callable[[str], object]) -> list[str]:
        """Call this once this machine's runs have stopped. Returns what went wrong."""
        for folder, attempt in self.sweeps:
            try:
                sweep_control.announce_end(folder, attempt)
                tell(f"Stopped {folder.name}. Continue it: rlaunch sweep {folder.name}")
            except (UserError, OSError) as error:
                self.problems.append(str(error))
        return self.problems


def withdraw_all(reason: str) -> Withdrawn:
    """Empty this machine's queue, so that nothing starts in the room that stopped runs leave."""
    withdrawn = Withdrawn()
    for folder in sweep.live_sweeps():
        if not sweep_control.is_elsewhere(folder):
            withdrawn.sweeps.append((folder, sweep_control.withdraw(folder)))
    for run in list(census.waiting_runs(QueueDir())):
        stop_run(run, reason)
        withdrawn.cancelled.append(run)
    return withdrawn
