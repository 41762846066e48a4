"""Imports torch once for several of a run's processes, and forks their supervisors.

Each supervisor forks its program in turn. So workers start at once, and share the memory that the imports take. If a
loader fails, the keeper starts the same processes one by one, and they report the cause.
"""

import gc
import importlib
import os
import sys
import time
from pathlib import Path

import msgspec

from rlaunch.keeper import forking
from rlaunch.keeper.keeper_start import KeeperCommand, start_keeper
from rlaunch.keeper.supervisor import fork_supervisor
from rlaunch.keeper.terminal import Pane
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir


class Order(msgspec.Struct):
    """What a loader reads from its standard input."""

    panes: dict[str, Pane | None]
    keeper: Identity
    keeper_command: KeeperCommand


def _import_modules(run: RunDir, order: Order) -> None:
    gc.disable()  # importing torch makes no garbage, and a fifth of its time went on looking for some
    for name in order.panes:
        for module in run.spec(name).require().preloads:
            importlib.import_module(module)
    gc.freeze()  # or a collection would write to every object, and the forks would share none
    gc.enable()


def _start_supervisors(run: RunDir, order: Order) -> None:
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
        _start_supervisors(run, order)
    except forking.BecameProgram as became:
        return became.process
    return None


def main(path: str, _room: str) -> None:
    if not forking.can_show_forks() or not (process := _load(RunDir(Path(path)))):
        os._exit(0)  # tearing torch down takes a while
    forking.take_over(process)
    sys.argv[1:] = process.argv[process.argv.index(sys.argv[0]) + 1 :]
    importlib.import_module(sys.argv[1]).main(*sys.argv[2:])
