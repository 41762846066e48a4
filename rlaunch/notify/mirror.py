"""Copies a run's curves and settings to a tracker. It only reads the run, and after an outage it catches up."""

import os
import textwrap
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from rlaunch.config.stored import stored_profile
from rlaunch.curves.reading import Curves
from rlaunch.launch.hook import say
from rlaunch.launch.notifier import WatchDir
from rlaunch.notify.redaction import shareable_settings
from rlaunch.notify.trackers import TRACKERS, Description, Tracker
from rlaunch.results.reading import means
from rlaunch.runs.files import Record, wait_for_lock
from rlaunch.runs.rundir import RunDir

SEND_SECONDS = 5.0
MAX_PAUSE_SECONDS = 120.0
CPU_SHARE = 0.01
# Of each curve, in one sending. A script may log far more often than a tracker accepts.
MAX_POINTS = 500


class Position(Struct, frozen=True):
    """How far the mirror has come, so that a resumed run continues the same run in the tracker."""

    owner: tuple[str, str, float]  # the tracker, the project and the run's start
    id: Annotated[str, Meta(pattern=r"\A\w+\Z")]
    launch: str
    steps: dict[str, int]
    format: int = 1


class Mirror:
    def __init__(self, run: RunDir, folder: WatchDir) -> None:
        self._run, self._launch, self._subscription = run, folder.path.name, folder.subscription.require()
        self._record = Record(run.path / ".notify" / "mirror.json", Position)
        self._profile = stored_profile(run, with_environ=True)
        self._tracker: Tracker | None = None

    @property
    def is_connected(self) -> bool:
        return self._tracker is not None

    def _connect(self) -> Tracker:
        settings, manifest, before = self._subscription.settings, self._run.manifest(), self._record.read()
        assert settings.tracker
        owner = (settings.tracker, settings.project, manifest.launches[0].time)
        is_same_folder = len({launch.inodes or launch.dir for launch in manifest.launches[-2:]}) == 1
        if before and not (before.owner == owner and (is_same_folder or before.launch == self._launch)):
            before = None  # a copy that is resumed must not write into its original's curves
        shared = shareable_settings(self._profile, self._subscription.environ)
        description = Description(settings.project, manifest.name, shared, self._run.labels.read() or [])
        tracker = TRACKERS[settings.tracker](description, before.id if before else None)
        steps = before.steps if before and before.id == tracker.id else {}
        if before and before.launch != self._launch:  # it goes back to its checkpoint
            steps = {name: min(step, manifest.launches[-1].first_step) for name, step in steps.items()}
        self._position = Position(owner, tracker.id, self._launch, steps)
        self._record.write(self._position)
        say(f"Mirroring to {settings.tracker}: {tracker.address}")
        return tracker

    def send(self) -> Tracker:
        self._tracker = self._tracker or self._connect()
        curves, sent, reached = Curves(self._run), self._position.steps, dict[str, int]()
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for name in curves.names():
            curve = means(curves, name)
            if len(fresh := curve.select(curve.steps > sent.get(name, -1))):
                fresh, reached[name] = fresh.thinned(MAX_POINTS), int(fresh.steps[-1])
                for step, value in zip(fresh.steps.tolist(), fresh.values.tolist(), strict=True):
                    rows[step][name] = value
        self._tracker.log(dict(sorted(rows.items())))
        if reached:
            sent.update(reached)
            self._record.write(self._position)
        return self._tracker


def _pause(folder: WatchDir, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not folder.final_status.exists():
        time.sleep(0.2)


def _end_with_parent(parent: int) -> None:
    """A killed runner's successor starts another mirror, and could not end this one if it hung."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main(folder_path: str, run_path: str) -> None:
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    folder, run = WatchDir(Path(folder_path)), RunDir(Path(run_path))
    (run.path / ".notify").mkdir(exist_ok=True)
    lock = wait_for_lock(run.path / ".notify" / "mirror.lock")  # the last launch's mirror may be finishing
    mirror, retry, problem = Mirror(run, folder), SEND_SECONDS, None
    with lock:
        while folder.subscription.exists():
            final, began = folder.final_status.read(), time.process_time()
            try:
                was_connected, tracker = mirror.is_connected, mirror.send()
                if final:
                    tracker.finish(final["state"])
                    say("The mirror is complete.")
                    return
            except Exception as error:  # the clients raise many kinds
                if problem is None:
                    cause = textwrap.shorten(f"{type(error).__name__}: {error}", 500)
                    say(f"The tracker failed, and is tried again. Training goes on. {cause}")
                problem, retry = error, min(2 * retry, MAX_PAUSE_SECONDS)
                time.sleep(1)
                _pause(folder, retry)
            else:
                if problem:
                    say("The tracker answers again.")
                problem, retry = None, SEND_SECONDS
                spent = time.process_time() - began if was_connected else 0
                _pause(folder, min(max(SEND_SECONDS, spent / CPU_SHARE), MAX_PAUSE_SECONDS))
