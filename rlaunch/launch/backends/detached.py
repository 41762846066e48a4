"""The `nohup` and `child` modes: supervisors with no terminal, each in a session of its own."""

import subprocess

from rlaunch.launch.backends import supervisor_argv
from rlaunch.runs.identity import Identity


class DetachedBackend:
    def start(self, names: list[str]) -> dict[str, Identity]:
        return {
            name: Identity.of(subprocess.Popen(supervisor_argv(name), start_new_session=True).pid) for name in names
        }

    def was_closed(self) -> bool:
        return False

    def close(self) -> None:
        pass
