"""Starting supervisors: as forks of the keeper, or of a loader that has imported torch once for all of them.

A loader's supervisors fork their programs in turn. So workers start at once, and share the memory that the imports
take. If a loader fails, the keeper starts the same processes one by one, and they report the cause.
"""

import gc
import importlib
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path

import msgspec

from rlaunch.keeper import process_tree
from rlaunch.keeper.guard import KeeperCommand, start_keeper
from rlaunch.keeper.supervisor import HANDLED_SIGNALS, BecameProgram, fork_supervisor, set_title
from rlaunch.keeper.terminal import Pane
from rlaunch.machine.python import module_argv
from rlaunch.runs.liveness import KEEPER_MARK, PROCESS_MARK, Identity
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

# Elsewhere a fork that does not exec is unsafe.
CAN_LOAD = sys.platform == "linux"


class Order(msgspec.Struct):
    """What a loader reads from its standard input."""

    panes: dict[str, Pane | None]
    keeper: Identity
    keeper_command: KeeperCommand


def _shared_environ(process: Process) -> dict[str, str]:
    return {name: value for name, value in process.env.items() if name != PROCESS_MARK}


def _is_wrapper(python: str) -> bool:
    """A script may treat each process in its own way, such as by binding it to a socket's memory."""
    with suppress(OSError), open(python, "rb") as file:
        return file.read(2) == b"#!"
    return False


def _groups(run: RunDir, names: list[str]) -> list[list[Process]]:
    """The processes in which an import would do just the same."""
    groups = defaultdict(list)
    for name in names:
        if not run.record(name).exists() and (process := run.spec(name).read()) and process.preloads:
            key = (process.argv[0], process.cwd, frozenset(_shared_environ(process).items()), str(process.cores))
            groups[key].append(process)
    return [group for group in groups.values() if len(group) > 1 and not _is_wrapper(group[0].argv[0])]


def _start_loader(run: RunDir, model: Process, panes: dict[str, Pane | None]) -> Identity:
    loader = subprocess.Popen(
        module_argv(model.argv[0], __name__, str(run.path)),
        env=_shared_environ(model) | {KEEPER_MARK: str(run.path)},
        cwd=model.cwd,
        stdin=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=(lambda: os.sched_setaffinity(0, model.cores or ())) if model.cores else None,
    )
    assert loader.stdin
    with loader.stdin:
        loader.stdin.write(msgspec.msgpack.encode(Order(panes, Identity.own(), KeeperCommand(dict(os.environ)))))
    return Identity.of(loader.pid)


def start_supervisors(run: RunDir, panes: dict[str, Pane | None], untried: list[str]) -> dict[str, Identity]:
    """Only the `untried` processes may get a loader. It stands for their supervisors until they exist."""
    started: dict[str, Identity] = {}
    for group in _groups(run, untried) if CAN_LOAD else []:
        own = {process.name: panes[process.name] for process in group}
        with suppress(OSError, subprocess.SubprocessError):  # each supervisor meets the same, and reports it
            started |= dict.fromkeys(own, _start_loader(run, group[0], own))
    return {name: started.get(name) or fork_supervisor(run, name, pane) for name, pane in panes.items()}


def _import_modules(run: RunDir, order: Order) -> None:
    gc.disable()  # importing torch makes no garbage, and a fifth of its time went on looking for some
    for name in order.panes:
        for module in run.spec(name).require().preloads:
            importlib.import_module(module)
    gc.freeze()  # or a collection would write to every object, and the forks would share none
    gc.enable()


def _fork_supervisors(run: RunDir, order: Order) -> None:
    if not order.keeper.is_alive():  # its successor makes new panes
        start_keeper(run, order.keeper_command)
        return
    started = {name: fork_supervisor(run, name, pane, None, order.keeper_command) for name, pane in order.panes.items()}
    # Until a supervisor has written its record, the keeper takes the loader for it.
    while any(supervisor.is_alive() and not run.record(name).exists() for name, supervisor in started.items()):
        time.sleep(0.01)


def _load(run: RunDir) -> Process | None:
    """Returns None in the loader, and the process to run in each program that was forked from it."""
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Order)
    for pane in filter(None, order.panes.values()):
        os.open(pane.device, os.O_RDWR | os.O_NOCTTY)  # if it is closed meanwhile, no other terminal gets its name
    _import_modules(run, order)
    sys.stdout.flush()  # or each fork would print it again
    try:
        _fork_supervisors(run, order)
    except BecameProgram as became:
        return became.process
    return None


def _become(process: Process) -> None:
    """In the fork, once nothing refers to the supervisor: leave the process as if it had just been started."""
    signal.set_wakeup_fd(-1)
    gc.collect()  # the supervisor's files must close now, before their descriptors are used again
    process_tree.close_inherited_files()
    del os.environ[KEEPER_MARK]
    os.environ[PROCESS_MARK] = process.name
    sys.argv[1:] = process.argv[process.argv.index(sys.argv[0]) + 1 :]
    set_title(" ".join([process.argv[0], process.name, *sys.argv[1:]]))
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # it is a terminal now
    for number in HANDLED_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)


def main(path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not (process := _load(RunDir(Path(path)))):
        os._exit(0)  # tearing torch down takes a while
    _become(process)
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
