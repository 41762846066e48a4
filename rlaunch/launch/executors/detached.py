"""The `nohup` and `child` modes: supervisors with no terminal, each in a session of its own."""

from rlaunch.launch.supervision.supervisor import fork_supervisor
from rlaunch.runs.identity import Identity
from rlaunch.runs.rundir import RunDir


class DetachedBackend:
    def __init__(self, run: RunDir) -> None:
        self._run = run

    def start(self, names: list[str]) -> dict[str, Identity]:
        return {name: fork_supervisor(self._run, name, None) for name in names}

    def was_closed(self) -> bool:
        return False

    def close(self) -> None:
        pass
