"""`down`: ending a run so that no process is left."""

from contextlib import nullcontext, suppress
from typing import IO

from msgspec.structs import replace

from rlaunch.common.errors import RunError
from rlaunch.launch import notifier
from rlaunch.launch.executors import DEFAULT_MODE, EXECUTORS, executor_for
from rlaunch.launch.snapshot import working_copy
from rlaunch.runs.files import wait_for_lock
from rlaunch.runs.liveness import wait_while
from rlaunch.runs.records import Cause
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live, read_status

# NFS may take this long to show another machine's writes.
SILENT_KEEPER_SECONDS = 60


def exclusively(run: RunDir, patience: float = 0) -> IO[bytes]:
    refusal = RunError(f"Another rlaunch command is changing {run.name} right now. Try again in a moment.")
    return wait_for_lock(run.launch_lock, patience, refusal)


def end_processes(run: RunDir) -> None:
    """Of a run that has ended or has just been told to. A damaged run's are still found by their records."""
    if run.is_copy():
        return
    manifest = run.manifest_file.read()
    mode = manifest.mode if manifest and manifest.mode in EXECUTORS else DEFAULT_MODE
    survivors = executor_for(mode).stop(run)
    working_copy.leave(run)  # its keeper has done so, unless it was killed
    notifier.note_end(run)
    if survivors:
        pids = ",".join(str(survivor.pid) for survivor in survivors)
        raise RunError(f"Some processes outlived SIGKILL, as a hung driver or disk can cause. See `ps -fp {pids}`.")


def _record_end(run: RunDir, reason: str, cause: Cause) -> None:
    try:
        status = read_status(run)
    except RunError:  # it is damaged
        if is_live(run):
            run.end("stopped", reason, cause=cause)
        return
    # The lock keeps the queue from starting the run at the moment that it is cancelled.
    with exclusively(run, patience=60) if status.state == "queued" else nullcontext():
        if status.has_ended:  # this is kept only where the run vanished without an outcome
            run.end("stopped" if status.state == "stopped" else "failed", status.reason or "", cause=Cause.VANISHED)
        else:
            run.end("stopped", reason, cause=cause)


def ask_to_stop(run: RunDir, reason: str, cause: Cause = Cause.USER, kill_after: float | None = None) -> None:
    """Returns at once, and the run's keeper does the rest. `kill_after` also hurries a stop that has begun."""
    if run.is_copy():
        return
    _record_end(run, reason, cause)
    if kill_after is not None and run.unended_mark.exists() and (outcome := run.outcome.read()):
        with suppress(OSError):
            run.outcome.write(replace(outcome, kill_after=kill_after))


def stop_run(run: RunDir, reason: str, cause: Cause = Cause.USER, kill_after: float | None = None) -> None:
    """Returns when no process is left, which takes as long as they need to save."""
    ask_to_stop(run, reason, cause, kill_after)
    try:
        is_far = is_elsewhere(run)
    except RunError:
        if run.outcome.exists():
            end_processes(run)
        raise
    if not is_far:
        end_processes(run)
    elif not wait_while(lambda: is_elsewhere(run), run.keeper.path, SILENT_KEEPER_SECONDS):
        host = run.manifest().launches[-1].host
        raise RunError(f"{run.name} was asked to stop, and {host} has not answered. Run `rlaunch down` there.")
