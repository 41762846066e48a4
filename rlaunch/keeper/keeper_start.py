"""Starting a run's keeper, and replacing one that has died or frozen."""

import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rlaunch.keeper import spare_keeper
from rlaunch.keeper.liveness import FROZEN_SECONDS, Stillness, modified
from rlaunch.runs.files import try_lock
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.rundir import RunDir


class KeeperCommand(NamedTuple):
    environ: dict[str, str]
    argv: list[str] = spare_keeper.KEEPER_ARGV


def start_keeper(
    run: RunDir, command: KeeperCommand, port_tokens: Sequence[int] = ()
) -> subprocess.Popen[bytes] | None:
    """Start a keeper unless one holds the lock. It inherits the lock, so there are never two."""
    if not (lock := try_lock(run.keeper_lock)):
        return None
    with lock, run.keeper_log.open("ab") as log:
        held = [lock.fileno(), *port_tokens]
        return spare_keeper.assign(run.path, command.environ, log.fileno(), held) or subprocess.Popen(
            command.argv,
            env={**command.environ, KEEPER_MARK: str(run.path)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=held,
            start_new_session=True,
        )


class KeeperGuard:
    """Each supervisor has one, so the run has no single process whose loss would end it."""

    def __init__(self, run: RunDir, command: KeeperCommand) -> None:
        self._run, self._command = run, command
        self._stillness = Stillness()

    def check(self) -> None:
        keeper = self._run.keeper.read()
        if self._stillness.observe(modified(self._run.keeper.path)) > FROZEN_SECONDS and keeper:
            keeper.identity.signal(signal.SIGKILL)
        if not (keeper and keeper.identity.is_alive()):
            with suppress(OSError):
                start_keeper(self._run, self._command)
