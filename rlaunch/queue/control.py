"""What commands do to the queue: making, continuing and stopping sweeps, and showing, pausing and reordering it."""

import os
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError, suggest
from rlaunch.config.agent_keys import refuse_identical
from rlaunch.config.load import Override
from rlaunch.config.stored import stored_profile
from rlaunch.launch import notifier, plan, start
from rlaunch.launch.agent_class import with_parent
from rlaunch.launch.executors import choose_mode, executor_for
from rlaunch.launch.hook import start_hook
from rlaunch.launch.runner_start import queue_name, start_runner, this_machine
from rlaunch.launch.snapshot.record import Snapshot, take_again
from rlaunch.launch.snapshot.tracking import public_variables, variables_read
from rlaunch.machine.python import choose_python
from rlaunch.queue import submit
from rlaunch.queue import sweep as sweeps
from rlaunch.queue.home_targets import HomeTarget
from rlaunch.queue.jobs import settled, targets_of
from rlaunch.queue.line import Entry, Line, Queue, require_space, turns
from rlaunch.queue.room import Needs, caller_environ_of, is_waiting, needs_of, total_memory
from rlaunch.queue.search import require_optuna
from rlaunch.queue.sweep import Attempt, Hosts, Sweep, SweepDir, read_sweep_status
from rlaunch.runs import home
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Cause, Mode
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live
from rlaunch.runs.trust import is_trusted
from rlaunch.targets import transfer
from rlaunch.targets.hosts import Host, host_names, named_variables
from rlaunch.targets.ssh_target import check_hosts
from rlaunch.targets.target import Target

START_SECONDS = 600
STOP_REASON = "its sweep was stopped"

Tell = Callable[[str], object]

# Making and continuing a sweep


def asked_mode(text: str | None) -> Mode | None:
    mode = choose_mode(text, []) if text else None
    if mode and executor_for(mode).in_foreground:
        raise UserError("--mode: a sweep outlives its terminal, so its runs use nohup, tmux or slurm.")
    return mode


def with_parents(sweep: Sweep) -> Sweep:
    """With what has to be asked of the user's own agent class."""
    environ = plan.caller_environ()
    refuse_identical(jobs := [with_parent(job, environ, sweep.cwd) for job in sweep.jobs])
    return replace(sweep, jobs=jobs)


def _first_needs(sweep: Sweep, mode: Mode) -> Needs | None:
    job = submit.with_one_thread(sweep.jobs[0])
    return None if submit.is_on_cluster(mode) else needs_of(job, plan.caller_environ(), pooled=True, cwd=sweep.cwd)


def _check(sweep: Sweep, mode: Mode) -> None:
    """Refuse now what would keep every run from starting, such as a bad --python."""
    submit.check_mode(sweep.jobs[0], mode, queued=False)
    _first_needs(sweep, mode)
    start.up(start.Request(sweep.jobs[0], sweep.profile, mode=mode, after_dir=sweep.after_dir), dry_run=True)


def _goes_on(folder: SweepDir, wanted: Sweep, now: Snapshot | None, is_named: bool, tell: Tell) -> bool:
    """Whether the same command continues this sweep. One that has only failed may be what the user has just fixed."""
    kept, status = folder.read().code, read_sweep_status(folder)
    is_edited = bool(kept and now and now.code.digest != kept)
    has_only_failed = status.state != "running" and status.failed and not status.finished
    if has_only_failed and not is_named and (is_edited or status.failed == wanted.total == len(status.trials)):
        tell(
            f"The runs of {folder.name} failed{' and the code has changed since' * is_edited}, so this is a new sweep."
        )
        return False
    return True


def _tell_of_edits(folder: SweepDir, tell: Tell) -> None:
    with suppress(RunError, OSError):
        if (kept := folder.read().code) and take_again(Snapshot.open(folder.code).code).code.digest != kept:
            tell(
                f"The code has changed since {folder.name} began, and it keeps to the code that it began with. "
                f"To try its failures with today's code: rlaunch rerun {folder.name} --state failed --latest-code"
            )


def _variables_read(sweep: Sweep, snapshot: Snapshot | None) -> dict[str, str]:
    words = [word for job in sweep.samples() for word in plan.workload_of(job).code_words()]
    return variables_read(snapshot, words, plan.caller_environ())


def _variables_now(folder: SweepDir) -> dict[str, str]:
    return _variables_read(folder.read(), Snapshot.open(folder.code) if folder.read().code else None)


def _began_in_such_a_shell(folder: SweepDir) -> bool:
    """The same words are another command if the script would read other variables, or run in another Python."""
    if (then := folder.variables.read()) is None:
        return True
    sweep = folder.read()
    has_python = all(job.python for job in sweep.jobs) or sweep.python == choose_python(None, plan.caller_environ())
    return has_python and public_variables(then) == public_variables(_variables_now(folder))


def _environ_for(folder: SweepDir) -> dict[str, str]:
    """This shell's variables, but those that the code reads stay as they were, so that its runs can be compared."""
    environ = plan.caller_environ()
    if (then := folder.variables.read()) is None:
        return environ
    kept = public_variables(then) | public_variables(_variables_now(folder))
    return {name: value for name, value in environ.items() if name not in kept} | {
        name: value for name, value in then.items() if name in kept
    }


def open_sweep(wanted: Sweep, name: str | None, mode: Mode | None, on_hosts: bool, tell: Tell) -> SweepDir:
    """The sweep that the same command made before, or else a new one, which keeps the code as it is now."""
    folder = sweeps.find_same(wanted, name, _began_in_such_a_shell)
    if wanted.search:
        require_optuna()
    if not (on_hosts or (folder and folder.is_on_hosts)):
        _check(wanted, mode or (folder.read() if folder else wanted).mode)
    snapshot = plan.snapshot_of(wanted.samples(), wanted.cwd, plan.caller_environ())
    if folder and _goes_on(folder, wanted, snapshot, name is not None, tell):
        return folder
    (home.home() / "sweeps").mkdir(parents=True, exist_ok=True)
    draft = home.home() / "sweeps" / f".code-{secrets.token_hex(8)}"
    try:
        if snapshot:
            snapshot.write(draft)
            wanted = replace(wanted, code=snapshot.code.digest)
        variables = _variables_read(wanted, snapshot)
        with Queue().locked():
            latest = sweeps.find_same(wanted, name, _began_in_such_a_shell)
            if latest and (folder is None or latest.name != folder.name):  # the same command, typed twice at once
                return latest
            folder = sweeps.claim(wanted, name)
            if snapshot:
                draft.rename(folder.code)
            if not on_hosts:  # which have shells of their own
                folder.make_private_folder()
                folder.variables.write(variables)
                wanted = replace(wanted, python=choose_python(None, plan.caller_environ()))
            folder.write(wanted)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    for notice in snapshot.limits_of_freezing() if snapshot else ():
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
        search = replace(search, trials=max(int(min(trials, search.size())), drawn))
    labels = list(dict.fromkeys([*before.labels, *labels]))
    after = replace(before, labels=labels, on_end=on_end or before.on_end, search=search, mode=mode or before.mode)
    if after != before:
        folder.write(after)


def find_hosts(sweep: Sweep, listed: str | None, tell: Tell) -> list[str] | None:
    return None if listed is None else check_hosts(listed, sweep.jobs, tell)


def _use_hosts(folder: SweepDir, hosts: list[str] | None, tell: Tell) -> None:
    """Go on with these hosts, or else with those that it had."""
    sweep = folder.read()
    variables = named_variables(name for job in sweep.jobs for name in job.send_environ)
    if folder.is_on_hosts:
        record = replace(folder.read_hosts(), hosts=hosts or folder.hosts())
    elif folder.is_running() or folder.runs():
        raise UserError(f"{folder.name} began on this machine, and stays here. Give --hosts with a new --name.")
    else:
        shutil.rmtree(folder.parcel, ignore_errors=True)
        record = Hosts(hosts=hosts or [], parcel=transfer.pack(sweep.samples(), sweep.cwd, folder.parcel, tell))
    for name in record.hosts:
        Host(name).expect_runs(variables)
    folder.hosts_file.write(record)


def _unfinished(folder: SweepDir) -> list[int]:
    """The jobs to start again when a sweep is continued. A search keeps the result of a trial that has one."""
    closed = {index for index, trial in enumerate(folder.read_trials().trials) if trial.state != "open"}
    states = enumerate(folder.states())
    return [index for index, state in states if state in ("failed", "stopped", "interrupted") and index not in closed]


def _sweep_entry(folder: SweepDir, attempt: Attempt, needs: Needs | None = None) -> Entry:
    sweep = folder.read()
    after = sweep.after if sweep.after and not (folder.runs() or folder.placements()) else None
    return Entry(kind="sweep", name=folder.name, needs=needs, after=after, parallel=attempt.parallel, left=sweep.total)


def begin(folder: SweepDir, parallel: int | None, hosts: list[str] | None, tell: Tell) -> None:
    """Put the sweep into this machine's queue. One that another queue is working on is left there."""
    queue, sweep, environ, name = Queue(), folder.read(), _environ_for(folder), folder.name
    if folder.log.exists():  # it has begun before
        _tell_of_edits(folder, tell)
    if not (folder.is_running() or read_sweep_status(folder).left):  # so that its hook does not run again
        tell(f"{name} has no runs left to make.")
        return
    if sweep.lacks_secrets:
        raise UserError(
            f"{name} was made in another home, where its variables and hooks have stayed. "
            "Start a new sweep from its profile or command."
        )
    if (attempt := folder.attempt.read()) and attempt.queue != queue.name and Queue(attempt.queue).has_heartbeat():
        tell(f"{name} is in the queue of {attempt.queue}. To move it here, stop it and continue it.")
        return
    folder.write(sweep)
    needs, retry = None, _unfinished(folder)
    if on_hosts := bool(hosts or folder.is_on_hosts):
        _use_hosts(folder, hosts, tell)
    else:
        with suppress(UserError):  # each run that cannot start is reported in its turn
            needs = _first_needs(sweep, sweep.mode)
    python = sweep.python if sweep.python and os.path.exists(sweep.python) else choose_python(None, environ)
    with queue.changing() as line:
        earlier = folder.attempt.read()
        if earlier is None or earlier.queue != queue.name or not queue.is_running():
            folder.log.write_text("")
            attempt = Attempt(
                id="", host=this_machine(), mode="", parallel=None, environ=environ, python=python, retry=retry
            )
        else:  # hosts are reached through this shell's ssh agent from now on
            attempt = replace(earlier, environ=environ) if on_hosts else earlier
        parallel = parallel or (earlier.parallel if earlier else None)
        folder.attempt.write(replace(attempt, id=secrets.token_hex(8), mode=sweep.mode, parallel=parallel))
        for index, placement in folder.placements().items():
            if placement.state == "live" and placement.target not in host_names():
                tell(f"{folder.run_name(index)} is made anew, since {placement.target} has been forgotten.")
                folder.place(index, None)
        if not line.find("sweep", name):
            line.append(_sweep_entry(folder, replace(attempt, parallel=parallel), needs))
    start_runner()
    tell(
        f"{name} has {sweep.total} run{'s' * (sweep.total > 1)}, and goes on without this terminal. "
        f"Follow or continue it: rlaunch sweep {name}   End it: rlaunch down {name}"
    )


def resume(folder: SweepDir, changes: Sequence[Override], on_end: str | None, mode: str | None, tell: Tell) -> None:
    if fixed := [change.flag for change in changes if change.flag != "--on-end"]:
        raise UserError(
            f"{fixed[0]}: {folder.name} is a sweep, and its settings are fixed. Start another to change them."
        )
    revise(folder, [], on_end, None, asked_mode(mode))
    begin(folder, None, None, tell)


def keep_going(folder: SweepDir) -> Entry | None:
    """For whoever follows a sweep: see that this machine's queue works on it, and return its place there."""
    attempt, queue = folder.attempt.read(), Queue()
    if attempt and attempt.queue == queue.name:
        start_runner()
    return queue.read().find("sweep", folder.name)


# Stopping


def take_attempt(folder: SweepDir) -> Attempt | None:
    """With the queue's lock held. Only one caller gets it, and that one must `announce_end`."""
    attempt = folder.attempt.read()
    try:
        folder.write_best()
    except (UserError, OSError) as error:
        folder.say(f"The best profile could not be written: {error}")
    folder.attempt.remove()
    return attempt


def announce_end(folder: SweepDir, attempt: Attempt | None) -> None:
    if attempt and (sweep := folder.read()).on_end:
        status = read_sweep_status(folder)
        start_hook(
            "on_end", sweep.on_end, msgspec.to_builtins(status), status.summary,
            environ=attempt.environ, cwd=sweep.cwd, log=folder.hook_log, timeout=sweep.jobs[0].notify.timeout,
        )  # fmt: skip


def _await_starts(queue: Queue, sweep: str | None = None) -> None:
    """A run that was being made at that moment can be stopped only once it is there."""
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and any(
        one.claim.name and sweep in (None, one.claim.sweep) for one in queue.read().reservations
    ):
        time.sleep(0.1)


def _stop_on_hosts(folder: SweepDir, kill_after: float | None) -> None:
    def stop_on(target: Target) -> str | None:
        live = {i: one for i, one in placements.items() if one.state == "live" and one.target == target.name}
        try:
            reports = target.stop([one.id for one in live.values()], STOP_REASON, wait=True)
            for index, placement in live.items():
                if reports[placement.id].state != "live":
                    target.fetch(placement.id, RunDir(folder.fetched / folder.run_name(index)))
                    folder.place(index, settled(folder, index, placement, reports[placement.id]))
        except UserError as error:
            return f"{error} Its runs of {folder.name} may be going on, so stop the sweep again later."
        return None

    placements, targets = folder.placements(), targets_of(folder, "nohup", plan.caller_environ(), kill_after)
    with ThreadPoolExecutor(len(targets)) as pool:
        if problems := [*filter(None, pool.map(stop_on, targets))]:
            raise RunError("\n".join(problems))


def _stop_runs(folder: SweepDir, attempt: Attempt | None, kill_after: float | None = None) -> None:
    try:
        if folder.is_on_hosts:
            _stop_on_hosts(folder, kill_after)
        live = [run.name for run in folder.runs() if run.path.parent != folder.fetched and is_live(run)]
        HomeTarget(folder, kill_after).stop(live, STOP_REASON, wait=True)
    finally:
        announce_end(folder, attempt)


def stop(folder: SweepDir, kill_after: float | None = None) -> None:
    """Wherever its runs are."""
    queue = Queue(attempt.queue if (attempt := folder.attempt.read()) else None)
    with queue.locked():
        attempt = take_attempt(folder)
        with suppress(OSError):  # on a full disk, the runner sees for itself that the attempt has gone
            (line := queue.read()).drop("sweep", folder.name)
            queue.write(line)
    _await_starts(queue, folder.name)
    _stop_runs(folder, attempt, kill_after)


def stopped_message(folder: SweepDir) -> str:
    return f"Stopped {folder.name}. Continue it: rlaunch sweep {folder.name}"


@dataclass
class Withdrawn:
    cancelled: list[RunDir] = field(default_factory=list)
    sweeps: list[tuple[SweepDir, Attempt | None]] = field(default_factory=list)

    def finish(self, tell: Tell) -> list[str]:
        """Call this once this machine's runs have stopped. Returns what went wrong."""
        problems = []
        for folder, attempt in self.sweeps:
            try:
                _stop_runs(folder, attempt)
                tell(stopped_message(folder))
            except (UserError, OSError) as error:
                problems.append(str(error))
        return problems


def withdraw_all(reason: str) -> Withdrawn:
    """Empty this machine's queue in one step, so that nothing starts in the room that stopped runs leave."""
    queue, withdrawn = Queue(), Withdrawn()
    with queue.locked():
        for folder in sweeps.live_sweeps():
            if (attempt := folder.attempt.read()) is None or attempt.host == this_machine():
                withdrawn.sweeps.append((folder, take_attempt(folder)))
        line = queue.read()
        starting = {reservation.claim.name for reservation in line.reservations}
        for run in _held_runs(queue):
            if run.name not in starting:
                run.end("stopped", reason, cause=Cause.USER)
                run.forget_secrets()
                withdrawn.cancelled.append(run)
        with suppress(OSError):  # a full disk
            queue.write(replace(line, entries=[]))
    for run in withdrawn.cancelled:
        notifier.note_end(run)
    _await_starts(queue)
    return withdrawn


# The line


def _held_runs(queue: Queue, leaving_out: frozenset[str] = frozenset()) -> list[RunDir]:
    found = []
    for run in home.unended_runs(leaving_out=leaving_out):
        with suppress(UserError, OSError):
            is_held = is_waiting(run) and not run.is_copy()
            if is_held and queue_name(run.manifest().launches[-1].host, caller_environ_of(run)) == queue.name:
                found.append(run)
    return found


def _run_entry(run: RunDir) -> Entry | None:
    manifest = run.manifest()
    # A sweep starts the runs that it holds, and a command that lives is about to add the entry itself.
    is_swept = sweeps.going_sweep_of(run) and not manifest.rerun_of
    launcher = manifest.launches[-1].launcher
    if is_swept or (launcher != Identity.own() and launcher.is_alive()) or not is_trusted(run):
        return None
    needs: Needs | None = None if submit.is_on_cluster(manifest.mode) else Needs()
    with suppress(UserError):  # its start will say what is wrong
        needs = needs and needs_of(stored_profile(run, with_environ=True), caller_environ_of(run), cwd=manifest.cwd)
    is_there = manifest.after and (home.listed_run(manifest.after) or sweeps.existing(manifest.after))
    after = manifest.after if is_there or len(manifest.launches) == 1 else None
    return Entry(kind="run", name=run.name, needs=needs, after=after, since=manifest.launches[-1].time)


def strays(queue: Queue, line: Line) -> list[Entry]:
    """Entries for whatever should have one, as after a command that was killed or a file that was damaged."""
    found: list[Entry | None] = []
    for folder in sweeps.live_sweeps():
        with suppress(OSError):
            if (
                (attempt := folder.attempt.read())
                and attempt.queue == queue.name
                and not line.find("sweep", folder.name)
            ):
                entry = Entry(kind="sweep", name=folder.name)
                with suppress(UserError):  # the runner will say what is damaged
                    entry = _sweep_entry(folder, attempt)
                found.append(replace(entry, since=os.path.getmtime(folder.attempt.path)))
    for run in _held_runs(queue, frozenset(entry.name for entry in line.entries if entry.kind == "run")):
        with suppress(UserError, OSError):
            found.append(_run_entry(run))
    return sorted(filter(None, found), key=lambda entry: entry.since)


def change_settings(cores: int | None, paused: bool | None) -> None:
    """0 cores means all. Continuing also starts the runner, as is needed after a reboot."""
    with (queue := Queue()).locked():
        settings = queue.settings()
        settings = settings if cores is None else replace(settings, cores=cores or None)
        settings = settings if paused is None else replace(settings, paused=paused)
        if settings != queue.settings():
            queue.settings_file.write(settings)
    if paused is False:
        start_runner()


def move_first(name: str) -> None:
    found = strays(queue := Queue(), queue.read())
    with queue.changing() as line:
        line.entries += [entry for entry in found if not line.find(entry.kind, entry.name)]
        queue.drop_ended_runs(line)
        if (entry := line.find("run", name) or line.find("sweep", name)) is None:
            hint = suggest(name, [entry.name for entry in line.entries]) if line.entries else "Nothing does."
            raise UserError(f"--first: '{name}' does not wait in this machine's queue. {hint}")
        line.drop(entry.kind, name)
        line.entries.insert(0, replace(entry, is_urgent=True))


class Waiting(Struct):
    """For a sweep, the figures are those of its next run."""

    name: str
    kind: str
    since: float
    runs_left: int
    cores: int
    memory: int
    gpus: float
    waits_for: str | None


class Holding(Struct):
    name: str
    cores: int
    memory: int
    gpus: list[str]


class QueueStatus(Struct):
    host: str
    running: bool
    paused: bool
    cores: int
    free_cores: int
    memory: int
    free_memory: int
    live: list[Holding]
    waiting: list[Waiting]


def _full_disk(folder: Path) -> str | None:
    """The runner cannot write that down."""
    try:
        require_space(folder)
    except TryLater:
        return f"space on the disk that holds {folder}, which is full"
    return None


def read_queue_status() -> QueueStatus:
    queue = Queue()
    line, paused, full_disk = queue.read(), queue.settings().paused, _full_disk(queue.path)
    queue.drop_ended_runs(line)
    line.entries = [entry for entry in line.entries if entry.kind == "run" or SweepDir(entry.name).is_running()]
    line.entries += strays(queue, line)
    room, waiting = queue.room(line), []
    entries = [entry for entry in line.entries if entry.kind == "sweep" or not line.is_starting(entry)]
    for entry, waits_for, _ in turns(entries, room, paused):
        needs = entry.needs or Needs(cores=0)
        with suppress(OSError):
            if entry.after and (run := home.listed_run(entry.after)) and sweeps.state_of(run) == "interrupted":
                waits_for = f"{entry.after}, which was cut short: `rlaunch resume {entry.after}`"
        figures = entry.left, needs.cores, needs.memory, needs.gpus / needs.sharers
        waiting.append(Waiting(entry.name, entry.kind, entry.since, *figures, full_disk or waits_for))
    live = [Holding(claim.name, claim.cores, claim.memory, claim.gpus) for claim in room.live if claim.name]
    return QueueStatus(
        this_machine(), queue.is_running(), paused, room.cores, room.free_cores(room.live), total_memory(),
        room.free_memory(room.live), live, waiting,
    )  # fmt: skip
