"""The `nohup` and `child` modes: supervisors with no terminal, each in a session of its own."""

from rlaunch.keeper.starter import SupervisorStarter
from rlaunch.runs.identity import Identity
from rlaunch.runs.rundir import RunDir


class DetachedBackend:
    def __init__(self, run: RunDir) -> None:
        self._starter = SupervisorStarter(run)

    def start(self, names: list[str]) -> dict[str, Identity]:
        return self._starter.start(dict.fromkeys(names))

    def was_closed(self) -> bool:
        return False

    def close(self) -> None:
        pass
