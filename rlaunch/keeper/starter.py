"""Starting supervisors: as forks of the keeper, or through a loader where their programs can share imports."""

import os
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import msgspec

from rlaunch.keeper.forking import ROOM, ROOM_VARIABLE
from rlaunch.keeper.keeper_start import KeeperCommand
from rlaunch.keeper.loader import Order
from rlaunch.keeper.supervisor import fork_supervisor
from rlaunch.keeper.terminal import Pane
from rlaunch.machine.python import module_argv
from rlaunch.runs.identity import Identity
from rlaunch.runs.marks import KEEPER_MARK, PROCESS_MARK, RUN_MARK
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

# Elsewhere a fork that does not exec is unsafe, and cannot be given its marks.
CAN_LOAD = sys.platform == "linux"


def _unmarked(process: Process) -> dict[str, str]:
    return {name: value for name, value in process.env.items() if name not in (RUN_MARK, PROCESS_MARK)}


def _is_wrapper(python: str) -> bool:
    """A script may treat each process in its own way, such as by binding it to a socket's memory."""
    with suppress(OSError), open(python, "rb") as file:
        return file.read(2) == b"#!"
    return False


class SupervisorStarter:
    def __init__(self, run: RunDir) -> None:
        self._run, self._tried = run, set[str]()

    def _groups(self, names: list[str]) -> list[list[Process]]:
        """Those that start for the first time, and in which an import would do just the same."""
        groups = defaultdict(list)
        for name in names:
            is_new = CAN_LOAD and name not in self._tried and not self._run.record(name).exists()
            if is_new and (process := self._run.spec(name).read()) and process.preloads:
                key = (process.argv[0], process.cwd, frozenset(_unmarked(process).items()), str(process.cores))
                groups[key].append(process)
        return [group for group in groups.values() if len(group) > 1 and not _is_wrapper(group[0].argv[0])]

    def _start_loader(self, model: Process, panes: dict[str, Pane | None]) -> Identity:
        path = str(self._run.path)
        loader = subprocess.Popen(
            module_argv(model.argv[0], "rlaunch.keeper.loader", path, ROOM),
            env=_unmarked(model) | {KEEPER_MARK: path, ROOM_VARIABLE: ROOM},
            cwd=model.cwd,
            stdin=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=(lambda: os.sched_setaffinity(0, model.cores or ())) if model.cores else None,
        )
        order = Order(panes, Identity.own(), KeeperCommand(dict(os.environ)))
        assert loader.stdin
        with loader.stdin:
            loader.stdin.write(msgspec.msgpack.encode(order))
        return Identity.of(loader.pid)

    def start(self, panes: dict[str, Pane | None]) -> dict[str, Identity]:
        """A loader stands for its processes' supervisors until they exist."""
        started: dict[str, Identity] = {}
        for group in self._groups(list(panes)):
            own = {process.name: panes[process.name] for process in group}
            with suppress(OSError, subprocess.SubprocessError):  # each supervisor meets the same, and reports it
                started |= dict.fromkeys(own, self._start_loader(group[0], own))
        self._tried |= panes.keys()
        return {name: started.get(name) or fork_supervisor(self._run, name, pane) for name, pane in panes.items()}
