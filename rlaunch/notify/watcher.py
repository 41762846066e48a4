"""Watches one launch from outside, so that it outlives the keeper. It runs the hooks and keeps the mirror going."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.common.children import dies_with_us
from rlaunch.common.errors import RunError
from rlaunch.common.printable import printable
from rlaunch.common.signals import STOP_SIGNALS, catch_signals
from rlaunch.keeper import process_tree
from rlaunch.keeper.liveness import Stillness, touch
from rlaunch.launch.notifier import WatchDir, as_json, notify_log
from rlaunch.machine.python import module_argv
from rlaunch.notify.hook import say, start_hook
from rlaunch.runs import home
from rlaunch.runs.identity import Identity
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.records import END_STATES
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

LOOK_SECONDS = 1.0
JOB_LOOK_SECONDS = 30.0  # each look asks Slurm's controller
# Without an outcome, a run must look dead for this long: a shared file system may fail for a moment.
DOUBT_SECONDS = 3.0
# After SIGTERM, as at a shutdown, the run has this long to end and be told of.
LAST_SECONDS = 30.0
MIRROR_RESTART_SECONDS = 60.0


def summarise(status: dict[str, Any]) -> str:
    """One line, for the subject of a mail or for a chat."""
    reason = f": {status['reason']}" if status["reason"] else ""
    facts = [f"step {status['step']:,}"] if status["step"] else []
    if (score := status["non_finite_return"] or status["mean_return"]) is not None:
        facts.append(f"mean return {float(score):.4g}")
    line = f"{status['name']} {status['state']}{reason}" + (f" ({', '.join(facts)})" if facts else "")
    return " ".join(printable(line).split())


class Watcher:
    def __init__(self, folder: WatchDir) -> None:
        self._folder, self._subscription = folder, folder.subscription.require()
        self._settings = self._subscription.settings
        self._run = RunDir(Path(self._subscription.dir), self._subscription.name)
        self._latest: dict[str, Any] | None = None
        self._doubt = Stillness()
        self._stalled_step = folder.stalled_step.read()
        self._mirror: Identity | None = None
        self._next_mirror = 0.0

    def _is_ours(self, run: RunDir) -> bool:
        manifest = run.manifest_file.read()
        return manifest is not None and manifest.id == self._folder.path.name and not run.is_copy()

    def _look(self) -> None:
        if not self._is_ours(self._run) and (renamed := next(filter(self._is_ours, home.all_runs()), None)):
            self._run = renamed
            self._end_mirror()  # its successor reads from the new place
        status = read_status(self._run)
        if not self._is_ours(self._run):
            raise RunError("it was launched again")
        self._latest = as_json(status)

    def _final_status(self) -> dict[str, Any] | None:
        """None while the run goes on. Empty for a run that was never seen."""
        try:
            self._look()
        except (OSError, RunError):
            if self._doubt.observe("gone") > 3 * DOUBT_SECONDS:
                return self._latest | {"state": "stopped", "reason": "its folder has gone"} if self._latest else {}
            return None
        assert self._latest
        has_ended = self._latest["state"] in END_STATES
        is_sure = self._doubt.observe(has_ended) > DOUBT_SECONDS or self._run.outcome.exists()
        return self._latest if has_ended and is_sure else None

    def _start_hook(self, key: str, command: str, status: dict[str, Any]) -> subprocess.Popen[bytes] | None:
        return start_hook(
            key, command, status, summarise(status), environ=self._subscription.environ,
            cwd=self._subscription.cwd, log=notify_log(self._run), timeout=self._settings.timeout,
        )  # fmt: skip

    def _tell_of_stall(self) -> None:
        """Once for each step at which it stalls, though a restart may stall there again."""
        status, command = self._latest, self._settings.on_stall
        if command and status and status["state"] == "stalled" and status["step"] != self._stalled_step:
            self._stalled_step = step = status["step"]
            with suppress(OSError):
                self._folder.stalled_step.write(step)
            self._start_hook("on_stall", command, status)

    def _keep_mirror(self) -> None:
        """A tracker's client may crash or hang, so it gets a process of its own."""
        is_running = self._mirror and self._mirror.is_alive()
        if not self._settings.tracker or is_running or time.monotonic() < self._next_mirror:
            return
        self._next_mirror, cwd = time.monotonic() + MIRROR_RESTART_SECONDS, self._subscription.cwd
        try:
            mirror = subprocess.Popen(
                module_argv(sys.executable, "rlaunch.notify.mirror", str(self._folder.path), str(self._run.path)),
                env=self._subscription.environ | {KEEPER_MARK: ""},
                cwd=cwd if os.path.isdir(cwd) else None, preexec_fn=dies_with_us(),
            )  # fmt: skip
            self._mirror = Identity.of(mirror.pid)
        except OSError as error:
            say(f"The mirror could not start: {error}")

    def _end_mirror(self) -> None:
        if self._mirror and self._mirror.is_alive():
            process_tree.terminate([*process_tree.children_of(self._mirror), self._mirror], 2)

    def _pause(self, seconds: float) -> None:
        touch(self._folder.watcher_host.path)
        process_tree.reap()
        time.sleep(seconds)

    def _wait(self) -> None:
        """Until the next look, which comes sooner once the run is ending."""
        began = time.monotonic()
        seconds = JOB_LOOK_SECONDS if self._latest and self._latest["job"] else LOOK_SECONDS
        while (waited := time.monotonic() - began) < seconds and not self._folder.final_status.exists():
            if waited > seconds / 5 and self._run.outcome.exists():
                return
            self._pause(min(seconds / 5, LOOK_SECONDS))

    def _is_first_to_tell(self) -> bool:
        try:
            self._folder.told_mark.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError | FileNotFoundError)  # a full disk must not silence it
        return True

    def _finish(self, status: dict[str, Any]) -> None:
        with suppress(OSError):
            self._folder.final_status.write(status)
        command = self._settings.on_end
        hook = self._start_hook("on_end", command, status) if command and status and self._is_first_to_tell() else None
        self._next_mirror = 0
        if status:
            self._keep_mirror()
        if self._mirror and process_tree.wait_until_gone([self._mirror], self._settings.timeout, self._pause):
            self._end_mirror()
            say(f"{self._settings.tracker} did not take the last values within {self._settings.timeout:g} s.")
        while hook and hook.poll() is None:
            self._pause(0.1)
        self._folder.remove()

    def watch(self, signals: list[int]) -> None:
        since_signal = Stillness()
        while self._folder.subscription.exists() and since_signal.observe(bool(signals) or object()) < LAST_SECONDS:
            seen, kept = self._final_status(), self._folder.final_status.read()
            if (final := seen if kept is None else kept) is not None:
                self._finish(final)
                return
            self._tell_of_stall()
            if self._latest and self._latest["state"] != "queued":
                self._keep_mirror()
            self._wait()


def main(path: str) -> None:
    signals, folder = catch_signals(STOP_SIGNALS), WatchDir(Path(path))
    if folder.subscription.exists():
        Watcher(folder).watch(signals)
    else:
        folder.remove()
