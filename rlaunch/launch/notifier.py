"""Keeps a watcher on each launch that has hooks or a tracker.

What the watcher needs is stored in the home and not in the run. So a run that was copied from elsewhere brings no
hook that could run by itself, and a message is still owed after the run was resumed or deleted.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rlaunch.common.errors import RunError
from rlaunch.config.notify import NotifySettings
from rlaunch.machine.python import module_argv
from rlaunch.runs import home
from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.marks import KEEPER_MARK, RUN_MARK
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

SUBSCRIPTION_FORMAT = 1
# Another machine that shares the home takes a watcher's place once it has been silent for this long.
SILENT_SECONDS = 120
LINGER_SECONDS = 15


class Subscription(msgspec.Struct, frozen=True, kw_only=True):
    format: int = SUBSCRIPTION_FORMAT
    name: str
    dir: str
    settings: NotifySettings
    environ: dict[str, str]
    cwd: str


class WatchDir:
    """Named by the launch's id. It exists until all that is owed has been sent."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path / "lock"
        self.subscription = Record(path / "subscription.json", Subscription, private=True, durable=True)
        self.watcher_host = Record(path / "watcher.json", str)  # the watcher keeps touching it
        self.final_status = Record(path / "final-status.json", dict[str, Any], durable=True)
        self.stalled_step = Record(path / "stalled-step.json", int)
        self.told_mark = path / "told"

    def remove(self) -> None:
        self.subscription.remove()
        shutil.rmtree(self.path, ignore_errors=True)


def _root() -> Path:
    return home.home() / "notify"


def _folder_of(run: RunDir) -> WatchDir | None:
    """Matching the id against what is there keeps a foreign run's id from naming any other path."""
    with suppress(OSError):
        if (ids := os.listdir(_root())) and (manifest := run.manifest_file.read()) and manifest.id in ids:
            return None if run.is_copy() else WatchDir(_root() / manifest.id)
    return None


def notify_log(run: RunDir) -> Path:
    return run.log("_notify")


def open_log(path: Path) -> int:
    """A message must go out even where the disk is full or the folder has gone."""
    try:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)


def unmarked_environ() -> dict[str, str]:
    """For a process that must outlive the run: nothing takes it for one of the run's programs."""
    return {name: value for name, value in os.environ.items() if name != RUN_MARK} | {KEEPER_MARK: ""}


def as_json(status: RunStatus) -> dict[str, Any]:
    """As `status --json` prints it, with null for NaN."""
    return json.loads(json.dumps(msgspec.to_builtins(status)), parse_constant=lambda _: None)


def subscribe(run: RunDir, manifest: Manifest, settings: NotifySettings, environ: dict[str, str]) -> None:
    if settings.on_end or settings.on_stall or settings.tracker:
        folder = WatchDir(_root() / manifest.id)
        folder.path.mkdir(mode=0o700, parents=True)
        folder.subscription.write(
            Subscription(name=run.name, dir=str(run.path), settings=settings, environ=environ, cwd=manifest.cwd)
        )


def _start_watcher(folder: WatchDir, silent_seconds: float = SILENT_SECONDS) -> None:
    """Unless there is one. It inherits the lock, so there are never two on a machine."""
    with suppress(OSError, RunError):
        host, subscription = folder.watcher_host.read(), folder.subscription.read()
        if subscription is None or subscription.format > SUBSCRIPTION_FORMAT:
            return
        is_elsewhere = host not in (None, socket.gethostname())
        if is_elsewhere and time.time() - folder.watcher_host.path.stat().st_mtime < silent_seconds:
            return
        if lock := try_lock(folder.lock):
            with lock, open(open_log(notify_log(RunDir(Path(subscription.dir)))), "wb") as log:
                with suppress(OSError):  # a full disk
                    folder.watcher_host.write(socket.gethostname())
                subprocess.Popen(
                    module_argv(sys.executable, "rlaunch.notify.watcher", str(folder.path)),
                    env=unmarked_environ() | {"RLAUNCH_HOME": str(home.home())}, cwd="/",
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[lock.fileno()], start_new_session=True,
                )  # fmt: skip


def watch(run: RunDir) -> None:
    """See that the run has its watcher, if it needs one. Like the functions below, this never raises."""
    if folder := _folder_of(run):
        _start_watcher(folder)


def note_end(run: RunDir, linger: bool = False) -> None:
    """Keep an ended run's status for its watcher, before a `resume` or a `clean` changes it.

    With `linger`, give the messages some time to go out: a job or a container may end with its command.
    """
    if (folder := _folder_of(run)) is None:
        return
    with suppress(OSError, RunError):
        if not folder.final_status.exists() and (status := read_status(run)).has_ended:
            folder.final_status.write(as_json(status))
        if not folder.subscription.exists():  # the watcher finished meanwhile, and may have missed that file
            folder.remove()
    _start_watcher(folder)
    deadline = time.monotonic() + LINGER_SECONDS * linger
    while folder.path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
        _start_watcher(folder, LINGER_SECONDS / 3)  # a job's node cannot wait long for a login node


def revive_watchers() -> None:
    """Replace those that died with their runs, as in a power cut. A run that is still queued has had none."""
    with suppress(OSError):
        for folder in map(WatchDir, _root().iterdir()):
            if folder.watcher_host.exists():
                _start_watcher(folder)
