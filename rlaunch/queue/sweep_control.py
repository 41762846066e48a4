"""Making, starting, stopping and ending a sweep."""

import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.writing import editable_yaml
from rlaunch.keeper import process_tree
from rlaunch.launch import plan, start
from rlaunch.launch.agent_class import with_parent
from rlaunch.launch.executors import choose_mode, executor_for
from rlaunch.launch.shutdown import stop_run
from rlaunch.launch.snapshot.keeping import freeze, snapshot_of
from rlaunch.launch.snapshot.record import read_frozen
from rlaunch.machine.python import choose_python
from rlaunch.notify.hook import start_hook
from rlaunch.queue import sweep as sweeps
from rlaunch.queue.needs import needs_of
from rlaunch.queue.store import Entry, QueueDir, this_machine
from rlaunch.queue.submit import check_mode
from rlaunch.queue.sweep import Attempt, Sweep, SweepDir
from rlaunch.queue.sweep_jobs import LocalRuns, require_optuna, unfinished
from rlaunch.queue.sweep_status import best_profile, read_sweep_status
from rlaunch.runs.files import replacing
from rlaunch.runs.records import Mode
from rlaunch.runs.status import is_live

# A cluster's controller is shared by everyone, so it is not sent a whole sweep at once.
MAX_SLURM_JOBS = 16
STOPS_AT_ONCE = 32


def settled(sweep: Sweep) -> Sweep:
    """With what has to be asked of the user's own agent class."""
    environ = plan.caller_environ()
    return replace(sweep, jobs=[with_parent(job, environ, sweep.cwd) for job in sweep.jobs])


def asked_mode(text: str | None) -> Mode | None:
    mode = choose_mode(text, []) if text else None
    if mode and executor_for(mode).in_foreground:
        raise UserError("--mode: a sweep outlives its terminal, so its runs use nohup, tmux or slurm.")
    return mode


def check(sweep: Sweep, mode: Mode) -> None:
    """Refuse now what would keep every run from starting, such as a bad --python."""
    job = sweep.jobs[0]
    check_mode(job, mode, queued=False)
    if sweep.search:
        require_optuna()
    if not executor_for(mode).on_cluster:
        needs_of(job, plan.caller_environ(), pooled=True)
    start.up(start.Request(job, sweep.profile, mode=mode), dry_run=True)


def _goes_on(folder: SweepDir, wanted: Sweep, is_named: bool, tell: Callable[[str], object]) -> bool:
    """Whether the same command continues this sweep. One that has only failed may be what the user has just fixed."""
    kept, status = folder.read().code, read_sweep_status(folder)
    is_edited = bool(kept and (now := snapshot_of(wanted.jobs[0], wanted.cwd)) and now.code.digest != kept)
    has_only_failed = status.state != "running" and status.failed and not status.finished
    if has_only_failed and not is_named and (is_edited or status.failed == wanted.total == len(status.trials)):
        tell(
            f"The runs of {folder.name} failed{' and the code has changed since' * is_edited}, so this is a new sweep."
        )
        return False
    if is_edited:
        tell(
            f"The code has changed since {folder.name} began, and it keeps to the code that it began with. "
            "To sweep today's code, give a new --name."
        )
    return True


def open_sweep(wanted: Sweep, name: str | None, tell: Callable[[str], object]) -> SweepDir:
    """The sweep that the same command made before, or else a new one, which keeps the code as it is now."""
    folder = sweeps.find_same(wanted, name)
    if folder and _goes_on(folder, wanted, name is not None, tell):
        return folder
    notices: list[str] = []
    with QueueDir().locked():
        latest = sweeps.find_same(wanted, name)
        if latest and (folder is None or latest.name != folder.name):  # the same command, typed twice at once
            return latest
        folder = sweeps.claim(wanted, name)
        frozen = freeze(wanted.jobs[0], wanted.cwd, folder.code, notices)
        folder.write(replace(wanted, code=read_frozen(frozen).code.digest if frozen else None))
    for notice in notices:
        tell(notice)
    return folder


def revise(folder: SweepDir, labels: Sequence[str], on_end: str | None, trials: int | None, mode: Mode | None) -> None:
    """Take in what may change when a sweep is continued. Labels go to the runs that are still to be made."""
    before = folder.read()
    search = before.search
    if trials is not None:
        if search is None:
            raise UserError(f"--trials is for a search, and {folder.name} is a grid. Leave it out.")
        if trials < (drawn := len(folder.read_trials().trials)):
            raise UserError(f"{folder.name} has drawn {drawn} trials already. Give --trials {drawn} or more.")
        search = replace(search, trials=trials)
    labels = list(dict.fromkeys([*before.labels, *labels]))
    after = replace(before, labels=labels, on_end=on_end or before.on_end, search=search, mode=mode or before.mode)
    if after != before:
        folder.write(replace(after, format=sweeps.SWEEP_FORMAT))


def stored_mode(folder: SweepDir) -> Mode:
    """A sweep that began on a cluster must not go on on its login node."""
    runner = folder.first_runner.read()
    return folder.read().mode or (runner.mode if runner else "nohup")


def _end_first_runner(folder: SweepDir) -> None:
    if runner := folder.first_runner.read():
        process_tree.terminate([runner.identity], grace=60)


def entry_for(folder: SweepDir, attempt: Attempt) -> Entry:
    on_cluster = executor_for(attempt.mode).on_cluster
    parallel = attempt.parallel or (MAX_SLURM_JOBS if on_cluster else None)
    return Entry(kind="sweep", name=folder.name, parallel=parallel, on_cluster=on_cluster, left=folder.read().total)


def begin(folder: SweepDir, parallel: int | None = None) -> Attempt:
    """Put the sweep into this machine's queue. One that another queue is working on is left there."""
    queue, sweep, environ = QueueDir(), folder.read(), plan.caller_environ()
    _end_first_runner(folder)
    if (attempt := folder.attempt.read()) and attempt.queue != queue.name and QueueDir(attempt.queue).has_pulse():
        return attempt
    with queue.locked():
        attempt = folder.attempt.read()
        if attempt is None or attempt.queue != queue.name or not queue.is_running():
            folder.log.write_text("")
            attempt = Attempt(
                id="", host=this_machine(), mode="", parallel=attempt.parallel if attempt else None, environ=environ,
                python=choose_python(sweep.jobs[0].python, environ), retry=unfinished(folder, LocalRuns(folder)),
            )  # fmt: skip
        attempt = replace(
            attempt, id=secrets.token_hex(8), mode=stored_mode(folder), parallel=parallel or attempt.parallel
        )
        if not queue.record("sweep", folder.name).exists():
            queue.append(entry_for(folder, attempt))
        folder.attempt.write(attempt)
        queue.ensure_runner()
    return attempt


def _write_best(folder: SweepDir) -> None:
    if profile := best_profile(folder):
        with replacing(folder.best_profile, private=True) as file:  # it holds `environ`
            file.write(editable_yaml(profile).encode(errors="replace"))


def take_attempt(folder: SweepDir) -> Attempt | None:
    """End the attempt. Only one caller gets it, and that one must `announce_end`."""
    attempt = folder.attempt.read()
    try:
        _write_best(folder)
    except (UserError, OSError) as error:
        folder.say(f"The best profile could not be written: {error}")
    try:
        os.unlink(folder.attempt.path)
    except FileNotFoundError:
        return None
    return attempt


def announce_end(folder: SweepDir, attempt: Attempt | None) -> None:
    if attempt and (sweep := folder.read()).on_end:
        status = read_sweep_status(folder)
        start_hook(
            "on_end", sweep.on_end, msgspec.to_builtins(status), status.summary,
            environ=attempt.environ, cwd=sweep.cwd, log=folder.hook_log, timeout=sweep.jobs[0].notify.timeout,
        )  # fmt: skip


def withdraw(folder: SweepDir) -> Attempt | None:
    """Let the sweep start no more runs."""
    _end_first_runner(folder)
    queue = QueueDir(attempt.queue if (attempt := folder.attempt.read()) else None)
    with queue.locked():
        queue.record("sweep", folder.name).remove()
        return take_attempt(folder)


def is_elsewhere(folder: SweepDir) -> bool:
    """Whether it is in the queue of another machine that shares this home."""
    return (attempt := folder.attempt.read()) is not None and attempt.host != this_machine()


def stop_runs(folder: SweepDir) -> None:
    with ThreadPoolExecutor(STOPS_AT_ONCE) as pool:
        list(pool.map(lambda run: stop_run(run, "its sweep was stopped"), filter(is_live, folder.runs())))


def stop(folder: SweepDir) -> None:
    attempt = withdraw(folder)
    try:
        stop_runs(folder)
    finally:
        announce_end(folder, attempt)
