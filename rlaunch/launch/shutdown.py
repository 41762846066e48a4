"""`down`: ending a run so that no process is left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rlaunch.common.errors import RunError
from rlaunch.keeper.clearing import MARGIN_SECONDS, longest_stop
from rlaunch.launch import notifier
from rlaunch.launch.executors import DEFAULT_MODE, EXECUTORS, executor_for
from rlaunch.runs.files import try_lock
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live, read_status


@contextmanager
def exclusively(run: RunDir, patience: float = 0) -> Iterator[None]:
    deadline = time.monotonic() + patience
    while not (lock := try_lock(run.launch_lock)):
        if time.monotonic() >= deadline:
            raise RunError(f"Another rlaunch command is changing {run.name} right now. Try again in a moment.")
        time.sleep(0.05)
    with lock:
        yield


def end_processes(run: RunDir) -> None:
    """Of a run that has ended or has just been told to. A damaged run's are still found by their records."""
    if run.is_copy():
        return
    manifest = run.manifest_file.read()
    mode = manifest.mode if manifest and manifest.mode in EXECUTORS else DEFAULT_MODE
    survivors = executor_for(mode).stop(run)
    notifier.note_end(run)
    if survivors:
        pids = ",".join(str(survivor.pid) for survivor in survivors)
        raise RunError(f"Some processes outlived SIGKILL, as a hung driver or disk can cause. See `ps -fp {pids}`.")


def _await_other_machine(run: RunDir) -> None:
    """Its keeper reads the outcome from the shared home, and stops the run."""
    deadline, host = time.monotonic() + longest_stop(run) + MARGIN_SECONDS, run.manifest().launches[-1].host
    while is_elsewhere(run):
        if time.monotonic() > deadline:
            raise RunError(f"{run.name} was asked to stop, and {host} has not answered. Run `rlaunch down` there.")
        time.sleep(0.2)


def stop_run(run: RunDir, reason: str, by_keyboard: bool = False) -> None:
    if run.is_copy():
        return
    try:
        status = read_status(run)
    except RunError:
        if is_live(run):
            run.end("stopped", reason)
            end_processes(run)
        raise
    # The lock keeps the queue from starting the run at the moment that it is cancelled.
    with exclusively(run, patience=60) if status.state == "queued" else nullcontext():
        if status.has_ended:  # this is kept only where the run vanished without an outcome
            run.end("stopped" if status.state == "stopped" else "failed", status.reason or "")
        else:
            run.end("stopped", reason, by_keyboard=by_keyboard)
    if status.state == "elsewhere":
        _await_other_machine(run)
    else:
        end_processes(run)
