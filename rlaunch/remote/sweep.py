"""An earlier name, until its users have moved."""

from types import SimpleNamespace

from rlaunch.queue.sweep import SweepDir


class HostRuns:
    def __init__(self, folder: SweepDir) -> None:
        self.placements = {
            i: SimpleNamespace(host=p.target, run=p.run, state=p.state) for i, p in folder.placements().items()
        }

    def load(self) -> "HostRuns":
        return self
