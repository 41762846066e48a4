"""Runs the hooks of each launch that has any, and keeps its mirror going. The machine's queue runner does this, so
that a run which dies with its keeper is still told of.

A subscription is stored in the home and not in the run. So a run from elsewhere brings no hook that could run by
itself, and a message is still owed after the run was resumed or deleted.
"""

import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from rlaunch.common.errors import RunError
from rlaunch.common.printable import printable
from rlaunch.config.notify import NotifySettings
from rlaunch.keeper import process_tree
from rlaunch.launch.hook import log_line, open_log, start_hook
from rlaunch.launch.runner_start import QueueFolder, start_runner
from rlaunch.machine.python import module_argv
from rlaunch.runs import home
from rlaunch.runs.files import Record
from rlaunch.runs.liveness import KEEPER_MARK, Identity
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

SUBSCRIPTION_FORMAT = 1
# Another machine that shares the home takes over once the first has been silent for this long.
SILENT_SECONDS = 120
LINGER_SECONDS = 15
JOB_POLL_SECONDS = 30  # each poll asks Slurm's controller
# Without an outcome, a run must seem dead for this long: a shared file system may fail for a moment.
DOUBT_SECONDS = 3
MIRROR_RESTART_SECONDS = 60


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
        self.path = path
        self.subscription = Record(path / "subscription.json", Subscription, private=True, durable=True)
        self.host = Record(path / "watcher.json", str)  # the queue whose runner serves it, and keeps touching this
        self.final_status = Record(path / "final-status.json", dict[str, Any], durable=True)
        self.stalled_step = Record(path / "stalled-step.json", int)
        self.told_mark = path / "told"

    def remove(self) -> None:
        self.subscription.remove()
        shutil.rmtree(self.path, ignore_errors=True)


def notify_log(run: RunDir) -> Path:
    return run.log("_notify")


def as_json(status: RunStatus) -> dict[str, Any]:
    """As `status --json` prints it, with null for NaN."""
    return json.loads(json.dumps(msgspec.to_builtins(status)), parse_constant=lambda _: None)


def summarise(status: dict[str, Any]) -> str:
    """One line, for the subject of a mail or for a chat."""
    reason = f": {status['reason']}" if status["reason"] else ""
    facts = [f"step {status['step']:,}"] if status["step"] else []
    if (score := status["non_finite_return"] or status["mean_return"]) is not None:
        facts.append(f"mean return {float(score):.4g}")
    line = f"{status['name']} {status['state']}{reason}" + (f" ({', '.join(facts)})" if facts else "")
    return " ".join(printable(line).split())


def _folders() -> dict[str, WatchDir]:
    with suppress(OSError):
        return {path.name: WatchDir(path) for path in (home.home() / "notify").iterdir()}
    return {}


def _folder_of(run: RunDir) -> WatchDir | None:
    """Matching the id against what is there keeps a foreign run's id from naming any other path."""
    with suppress(OSError):
        if (folders := _folders()) and (manifest := run.manifest_file.read()) and not run.is_copy():
            return folders.get(manifest.id)
    return None


def subscribe(run: RunDir, manifest: Manifest, settings: NotifySettings, environ: dict[str, str]) -> None:
    if settings.on_end or settings.on_stall or settings.tracker:
        folder = WatchDir(home.home() / "notify" / manifest.id)
        folder.path.mkdir(mode=0o700, parents=True)
        folder.subscription.write(
            Subscription(name=run.name, dir=str(run.path), settings=settings, environ=environ, cwd=manifest.cwd)
        )


def _take(folder: WatchDir, silent_seconds: float = SILENT_SECONDS) -> None:
    """Give it to this machine's runner, unless another machine's has it."""
    with suppress(OSError):
        if (host := folder.host.read()) != (here := QueueFolder().name):
            if host and time.time() - folder.host.path.stat().st_mtime < silent_seconds:
                return
            folder.host.write(here)
    start_runner()


def watch(run: RunDir) -> None:
    """See that the run is watched, if it needs to be. Like the functions below, this never raises."""
    if folder := _folder_of(run):
        _take(folder)


def note_end(run: RunDir, linger: bool = False) -> None:
    """Keep an ended run's status for its hook, before a `resume` or a `clean` changes it.

    With `linger`, give the messages some time to go out: a job or a container may end with its command.
    """
    if (folder := _folder_of(run)) is None:
        return
    with suppress(OSError, RunError):
        if not folder.final_status.exists() and (status := read_status(run)).has_ended:
            folder.final_status.write(as_json(status))
        if not folder.subscription.exists():  # the runner finished meanwhile, and may have missed that file
            folder.remove()
            return
    _take(folder)
    deadline = time.monotonic() + LINGER_SECONDS * linger
    while folder.path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
        _take(folder, LINGER_SECONDS / 3)  # a job's node cannot wait long for a login node


def revive() -> None:
    """After a power cut, the next command does this. A run that is still queued is not watched yet."""
    for folder in _folders().values():
        if folder.host.exists():
            _take(folder)


class _Watch:
    """One subscription, as the runner serves it."""

    def __init__(self, folder: WatchDir, subscription: Subscription) -> None:
        self._folder, self._subscription, self._settings = folder, subscription, subscription.settings
        self._run = RunDir(Path(subscription.dir), subscription.name)
        self._status: dict[str, Any] = {}
        self._seen_alive = self._polled = time.monotonic()
        self._ended: float | None = None
        self._hook: subprocess.Popen[bytes] | None = None
        self._mirror: subprocess.Popen[bytes] | None = None
        self._next_mirror = 0.0

    def _is_ours(self, run: RunDir) -> bool:
        manifest = run.manifest_file.read()
        return manifest is not None and manifest.id == self._folder.path.name and not run.is_copy()

    def _poll(self) -> dict[str, Any] | None:
        """The final status, or None while the run goes on. It is empty for a run that was never seen."""
        now = time.monotonic()
        if self._status.get("job") and now < self._polled + JOB_POLL_SECONDS and not self._run.outcome.exists():
            return None
        self._polled = now
        try:
            if not self._is_ours(self._run) and (renamed := next(filter(self._is_ours, home.all_runs()), None)):
                self._run = renamed
                self._end_mirror()  # its successor reads from the new place
            status = read_status(self._run)
            if not self._is_ours(self._run):
                raise RunError("it was launched again")
        except (OSError, RunError):
            if now < self._seen_alive + 3 * DOUBT_SECONDS:
                return None
            return self._status and self._status | {"state": "stopped", "reason": "its folder has gone"}
        self._status = as_json(status)
        if not status.has_ended:
            self._seen_alive = now
        is_sure = now > self._seen_alive + DOUBT_SECONDS or self._run.outcome.exists()
        return self._status if status.has_ended and is_sure else None

    def _start_hook(self, key: str, command: str) -> subprocess.Popen[bytes] | None:
        return start_hook(
            key, command, self._status, summarise(self._status), environ=self._subscription.environ,
            cwd=self._subscription.cwd, log=notify_log(self._run), timeout=self._settings.timeout,
        )  # fmt: skip

    def _tell_of_stall(self) -> None:
        """Once for each step at which it stalls, though a restart may stall there again."""
        step, command = self._status.get("step"), self._settings.on_stall
        if command and self._status.get("state") == "stalled" and step != self._folder.stalled_step.read():
            self._folder.stalled_step.write(self._status["step"])
            self._start_hook("on_stall", command)

    def _tell_of_end(self) -> None:
        try:
            self._folder.told_mark.touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return
        except OSError:
            pass  # a full disk must not silence it
        if self._settings.on_end:
            self._hook = self._start_hook("on_end", self._settings.on_end)

    def _keep_mirror(self) -> None:
        """A tracker's client may crash or hang, so it gets a process of its own."""
        is_running = self._mirror and self._mirror.poll() is None
        if not self._settings.tracker or is_running or time.monotonic() < self._next_mirror:
            return
        self._next_mirror, cwd = time.monotonic() + MIRROR_RESTART_SECONDS, self._subscription.cwd
        with open(open_log(notify_log(self._run)), "wb") as log:
            self._mirror = subprocess.Popen(
                module_argv(sys.executable, "rlaunch.notify.mirror", str(self._folder.path), str(self._run.path)),
                env=self._subscription.environ | {KEEPER_MARK: "", "RLAUNCH_HOME": str(home.home())},
                cwd=cwd if os.path.isdir(cwd) else None, stdout=log, stderr=log,
            )  # fmt: skip

    def _end_mirror(self) -> None:
        if self._mirror and self._mirror.poll() is None:
            mirror = Identity.of(self._mirror.pid)
            process_tree.terminate([*process_tree.children_of(mirror), mirror], 2)
            self._next_mirror = 0

    def serve(self) -> None:
        if self._ended is None:
            seen, kept = self._poll(), self._folder.final_status.read()
            if (final := seen if kept is None else kept) is None:
                self._tell_of_stall()
                if self._status.get("state") not in (None, "queued"):
                    self._keep_mirror()
                return
            self._status, self._ended, self._next_mirror = final, time.monotonic(), 0
            with suppress(OSError):
                self._folder.final_status.write(final)
            if final:
                self._tell_of_end()
                self._keep_mirror()
        if self._mirror and self._mirror.poll() is None and time.monotonic() > self._ended + self._settings.timeout:
            self._end_mirror()
            late = f"{self._settings.tracker} did not take the last values within {self._settings.timeout:g} s."
            log_line(notify_log(self._run), late)
        if all(child is None or child.poll() is not None for child in (self._hook, self._mirror)):
            self._folder.remove()


_watches: dict[str, _Watch] = {}


def serve_all() -> bool:
    """The runner calls this every second, for as long as it returns True."""
    here, served = QueueFolder().name, {}
    for launch, folder in _folders().items():
        try:
            subscription = folder.subscription.read()
            if subscription and subscription.format <= SUBSCRIPTION_FORMAT and folder.host.read() == here:
                served[launch] = _watches.get(launch) or _Watch(folder, subscription)
                os.utime(folder.host.path)
                served[launch].serve()
        except Exception:  # one run's trouble must not silence the others
            traceback.print_exc()
    _watches.clear()
    _watches.update(served)
    return bool(served)
