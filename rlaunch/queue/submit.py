"""Starting a single run with regard to the machine: through the queue, after another, or on GPUs that are free."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.config.load import Override, amend, flag_overrides, parse_assignment
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import plan, resuming, start
from rlaunch.launch.agent_class import with_parent
from rlaunch.launch.executors import choose_mode, executor_for
from rlaunch.launch.runner_start import start_runner
from rlaunch.machine.cores import split_list
from rlaunch.machine.gpus import driver_report, parse_auto
from rlaunch.queue import sweep as sweeps
from rlaunch.queue.line import Entry, Queue, require_space
from rlaunch.queue.room import AutoChoice, Needs, asked_profile, auto_choice, needs_of
from rlaunch.queue.wandb_file import with_derived_vars
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

# --after


def has_finished(name: str) -> bool:
    """Of the run or sweep that another waits for. Raises `RunError` if it has ended in any other way.

    A run that a reboot cut short is still waited for, so that resuming it takes up the whole chain.
    """
    if run := home.listed_run(name):
        state: str = sweeps.state_of(run)
    elif (folder := sweeps.existing(name)) is None:
        state = "removed"
    elif (state := "running" if folder.is_running() else sweeps.read_sweep_status(folder).state) == "finished":
        folder.link_outputs()
    if state in ("failed", "stopped", "removed"):
        raise RunError(f"{name}, which it was to follow, {'failed' if state == 'failed' else f'was {state}'}")
    return state == "finished"


def find_predecessor(reference: str) -> tuple[str, str]:
    """The name of the run or sweep that `--after` means, and its `{after.run_dir}`."""
    if folder := sweeps.named(reference):
        name, output = folder.name, folder.outputs
    elif home.is_recorded(run := home.find_run(reference)):
        name, output = run.name, run.output
    else:
        raise UserError(f"--after: {reference} is not one of the runs that `rlaunch status` lists on this machine.")
    try:
        has_finished(name)
    except RunError as error:
        raise RunError(f"--after: {error}. Continue it first: rlaunch resume {name}") from None
    return name, str(output)


def _latest_rerun(name: str) -> str:
    """Of a run that did not finish, the rerun that has taken its place. Any other name stays as it is."""
    if (run := home.listed_run(name)) is None or sweeps.state_of(run) in ("live", "finished"):
        return name
    manifests = ((other.name, other.manifest_file.read()) for other in home.all_runs())
    began = run.manifest().launches[0].time
    reruns = [(one.launches[0].time, other) for other, one in manifests if one and one.rerun_of == name]
    return _latest_rerun(max(reruns)[1]) if reruns and max(reruns)[0] > began else name


def _predecessor_of(run: RunDir, or_its_rerun: bool = False) -> tuple[str, str] | None:
    """What the run waits for when it is started again. One that has started before can do without."""
    if (name := run.manifest().after) is None:
        return None
    try:
        return find_predecessor(_latest_rerun(name) if or_its_rerun else name)
    except UserError:
        if run.keeper.exists():
            return None
        raise


# GPUs


def gpus_value(needs: Needs, chosen: Sequence[str]) -> str | None:
    """The chosen GPUs as a value for --gpus."""
    return ",".join(value for entry, value in needs.pool.items() if entry in chosen) or None


def asked_gpus(profile: Profile) -> str | None:
    return ",".join(split_list(profile.gpus or "")) or None


def _remember_auto(run: RunDir, profile: Profile, given: str | None) -> None:
    if given and parse_auto(profile.gpus):
        auto_choice(run).write(AutoChoice(asked_gpus(profile) or "", given))
    else:
        auto_choice(run).remove()


@contextmanager
def _free_gpus(needs: Needs) -> Iterator[str | None]:
    """They are reserved until the block has started its run."""
    queue, cards = Queue(), driver_report()
    with queue.changing() as line:
        queue.drop_ended_runs(line)
        room = queue.room(line)
        room.cards = cards
        if (fit := room.fit_gpus(needs, room.live)).lacks:
            raise RunError(f"--gpus auto: the run lacks {fit.lacks[0]}. Add --queue to wait.")
        reservation = line.reserve(Entry(kind="run", name="", needs=needs).claim(fit.gpus))
    try:
        yield gpus_value(needs, fit.gpus)
    finally:
        queue.release(reservation)


# The queue


def is_on_cluster(mode: str | None) -> bool:
    return executor_for(choose_mode(mode, [])).on_cluster


def check_mode(profile: Profile, mode: str | None, queued: bool, flag: str = "--queue") -> None:
    if is_on_cluster(mode) and parse_auto(profile.gpus):
        raise UserError("--gpus auto chooses among this machine's GPUs. On Slurm, use --gpus-per-node.")
    if queued and executor_for(choose_mode(mode, [])).in_foreground:
        raise UserError(f"{flag}: a queued run starts without this terminal, so it needs --mode tmux or nohup.")


def lacks(profile: Profile, environ: Mapping[str, str], pooled: bool = False, cwd: str = "") -> str | None:
    """What the run would wait for if it were queued now, or None if it would start at once."""
    entry = Entry(kind="run", name="", needs=needs_of(with_one_thread(profile), environ, pooled, cwd))
    return Queue().turns_now(entry)[-1].waits_for


def with_one_thread(profile: Profile) -> Profile:
    """Left alone, a script would start a thread for every core, and it is counted at one."""
    return replace(profile, threads=profile.threads or 1)


def start_held(run: RunDir, gpus: str | None = None) -> start.Planned:
    """After `TryLater` the run is still queued."""
    require_space(run.path)
    _remember_auto(run, stored_profile(run), gpus)
    return start.release(run, gpus=gpus)


def _enqueue(planned: start.Planned, needs: Needs | None, after: str | None) -> start.Planned:
    queue, name = Queue(), planned.run.name
    if after and has_finished(after):
        after = None
    problem = None
    if needs is None and (after is None or ((run := home.listed_run(after)) and run.job.exists())):
        try:  # Slurm has a queue of its own, and can wait for another job
            started = start_held(planned.run)
            return dataclasses.replace(started, notices=list(dict.fromkeys([*planned.notices, *started.notices])))
        except TryLater as error:
            problem = str(error)
    with queue.changing() as line:
        line.append(Entry(kind="run", name=name, needs=needs, after=after, problem=problem))
    lack = queue.waits_for("run", name)
    start_runner()
    if lack:
        planned.notices.append(f"{name} waits for {lack.rstrip('.')}. See `rlaunch queue`.")
    return planned


def _up(request: start.Request, dry_run: bool, queued: bool, pooled: bool) -> start.Planned:
    profile, environ, cwd = request.profile, request.environ, request.cwd
    if is_on_cluster(request.mode):
        planned = start.up(request, dry_run, hold=True)
        try:
            return planned if dry_run else _enqueue(planned, None, request.after)
        except UserError:
            if not planned.run.job.exists():  # Slurm has refused it, so its name stays free
                home.delete_run(planned.run)
            raise
    if queued:
        profile = with_one_thread(profile if dry_run else with_parent(profile, environ, cwd))
        needs = needs_of(profile, environ, pooled, cwd)
        planned = start.up(dataclasses.replace(request, profile=profile), dry_run, hold=True)
        return planned if dry_run else _enqueue(planned, needs, request.after)
    if not parse_auto(profile.gpus):
        return start.up(request, dry_run)
    with _free_gpus(needs_of(profile, environ, cwd=cwd)) as given:
        planned = start.up(dataclasses.replace(request, profile=replace(profile, gpus=given)), dry_run)
        if not dry_run:
            _remember_auto(planned.run, profile, given)
    return planned


def up(
    request: start.Request, dry_run: bool = False, queued: bool = False, pooled: bool = False, after: str | None = None
) -> start.Planned:
    """`start.up`, with `--queue`, `--after` and `--gpus auto`. A rerun takes the place of its original in its sweep."""
    original = home.listed_run(request.rerun_of) if request.rerun_of else None
    found = find_predecessor(after) if after is not None else original and _predecessor_of(original, or_its_rerun=True)
    name, output = found or (None, request.after_dir)
    must_wait = name is not None and (after is not None or not has_finished(name))
    check_mode(request.profile, request.mode, queued or must_wait, "--queue" if queued else "--after")
    request = dataclasses.replace(request, profile=with_derived_vars(request.profile), after=name, after_dir=output)
    planned = _up(request, dry_run, queued or must_wait, pooled)
    if request.sweep and request.rerun_of and not dry_run and (folder := sweeps.existing(request.sweep)):
        with Queue().locked():
            folder.add_rerun(planned.run.name, request.rerun_of)
    return planned


def resume(
    run: RunDir,
    changes: list[Override],
    mode: str | None = None,
    *,
    queued: bool = False,
    trust: bool = False,
    announce: Callable[[start.Planned], object] = id,
) -> start.Planned:
    """`resuming.resume`, likewise. A run that had asked for `auto` chooses again, since its GPUs may be taken now."""
    go_on = partial(resuming.resume, run, mode=mode, trust=trust, announce=announce)
    if is_live(run):
        return go_on(changes)  # which says why it cannot
    environ, profile, manifest = plan.caller_environ(), amend(asked_profile(run), changes), run.manifest()
    effective_mode = mode or manifest.mode
    derived = with_derived_vars(profile).vars.items() - profile.vars.items()
    changes = [*changes, *(parse_assignment(f"vars.{name}={text}") for name, text in derived)]
    after = found[0] if (found := _predecessor_of(run)) else None
    queued = queued or (after is not None and not has_finished(after))
    check_mode(profile, effective_mode, queued)

    def with_settings(gpus: str | None, threads: int | None = None) -> list[Override]:
        return [*changes, *flag_overrides({"--gpus": ("gpus", gpus), "--queue": ("threads", threads)})]

    if is_on_cluster(effective_mode):
        return _enqueue(go_on(changes, hold=True), None, after)
    if queued:
        needs = needs_of(profile, environ)
        return _enqueue(go_on(with_settings(asked_gpus(profile), profile.threads or 1), hold=True), needs, after)
    if not parse_auto(profile.gpus):
        return go_on(changes)
    with _free_gpus(needs_of(profile, environ)) as given:
        planned = go_on(with_settings(given))
        _remember_auto(run, profile, given)
    return planned
