"""Keeping a run whole: it always has one keeper, and its folder may be moved."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rlaunch.runs.files import try_lock
from rlaunch.runs.liveness import FROZEN_SECONDS, KEEPER_MARK, Stillness, last_beat
from rlaunch.runs.rundir import RunDir


class KeeperCommand(NamedTuple):
    environ: dict[str, str]
    python: str = sys.executable


def start_keeper(run: RunDir, command: KeeperCommand, ports: Sequence[int] = ()) -> subprocess.Popen[bytes] | None:
    """Start a keeper unless one holds the lock. It inherits the lock, so there are never two."""
    if not (lock := try_lock(run.keeper_lock)):
        return None
    with lock, run.keeper_log.open("ab") as log:
        return subprocess.Popen(
            [command.python, "-P", "-m", "rlaunch.keeper.keeper"],
            env={**command.environ, KEEPER_MARK: str(run.path)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno(), *ports],
            start_new_session=True,
        )


class KeeperGuard:
    """Replaces a dead or frozen keeper. Each supervisor has one, so the run depends on no single process."""

    def __init__(self, run: RunDir, command: KeeperCommand) -> None:
        self._run, self._command = run, command
        self._silence = Stillness()

    def check(self) -> None:
        keeper = self._run.keeper.read()
        if self._silence.observe(last_beat(self._run.keeper.path)) > FROZEN_SECONDS and keeper:
            keeper.identity.signal(signal.SIGKILL)
        if not (keeper and keeper.identity.is_alive()):
            with suppress(OSError):
                start_keeper(self._run, self._command)


class FolderGuard:
    """A run's programs know only its first path. If it is moved, that becomes a link until they end (Linux only)."""

    def __init__(self, run: RunDir) -> None:
        self._path, self._folder = run.path, os.open(run.path, os.O_RDONLY | os.O_DIRECTORY)

    def check(self) -> None:
        if os.path.exists(self._path):
            return
        with suppress(OSError):
            if os.path.isdir(new_path := os.readlink(f"/proc/self/fd/{self._folder}")):
                if self._path.is_symlink():  # it was moved again
                    self._path.unlink()
                self._path.symlink_to(new_path)

    def remove_link(self) -> None:
        if self._path.is_symlink():
            self._path.unlink()
