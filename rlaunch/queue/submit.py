"""Starting a single run with regard to the machine: through the queue, or at once on GPUs that are free."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config.load import Override, amend, flag_overrides
from rlaunch.config.schema import Profile
from rlaunch.launch import plan, start
from rlaunch.launch.agent_class import with_parent
from rlaunch.launch.executors import choose_mode, executor_for
from rlaunch.machine.cores import split_list
from rlaunch.machine.gpus import parse_auto
from rlaunch.queue import census
from rlaunch.queue.needs import AutoChoice, Needs, asked_profile, auto_choice, needs_of
from rlaunch.queue.order import turns
from rlaunch.queue.room import Room
from rlaunch.queue.store import Entry, Kind, QueueDir
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


def current_room(queue: QueueDir) -> Room:
    return Room(queue.cores(), list(census.claims_of(census.busy_runs())))


def waits_for(kind: Kind, name: str) -> str | None:
    """What keeps a queued run, or a sweep's next run, from starting."""
    queue = QueueDir()
    line = turns(queue.entries(), current_room(queue))
    return next((why for entry, why, _ in line if (entry.kind, entry.name) == (kind, name) and entry.needs), None)


def lacks(profile: Profile, environ: Mapping[str, str], pooled: bool = False) -> str | None:
    """What the run would wait for if it were queued now, or None if it would start at once."""
    queue = QueueDir()
    entry = Entry(kind="run", name="", needs=needs_of(profile, environ, pooled))
    return list(turns([*queue.entries(), entry], current_room(queue)))[-1].waits_for


def check_mode(profile: Profile, mode: str | None, queued: bool) -> None:
    executor = executor_for(choose_mode(mode, []))
    if executor.on_cluster and parse_auto(profile.gpus):
        raise UserError("--gpus auto chooses among this machine's GPUs. On Slurm, use --gpus-per-node.")
    if executor.in_foreground and queued:
        raise UserError("--queue: a queued run starts without this terminal, so it needs --mode tmux or nohup.")


def _waits_here(mode: str | None, queued: bool) -> bool:
    """Slurm has a queue of its own."""
    return queued and not executor_for(choose_mode(mode, [])).on_cluster


def gpus_value(needs: Needs, chosen: Sequence[str]) -> str | None:
    """The chosen GPUs as a value for --gpus."""
    return ",".join(value for entry, value in needs.pool.items() if entry in chosen) or None


def remember_auto(run: RunDir, profile: Profile, given: str | None) -> None:
    if given and profile.gpus and parse_auto(profile.gpus):
        auto_choice(run).write(AutoChoice(",".join(split_list(profile.gpus)), given))
    else:
        auto_choice(run).remove()


def _free_gpus(queue: QueueDir, profile: Profile, environ: Mapping[str, str]) -> str | None:
    needs, room = needs_of(profile, environ), current_room(queue)
    fit = room.fit_gpus(needs, room.live)
    if fit.lacks:
        raise RunError(f"--gpus auto: the run lacks {fit.lacks[0]}. Add --queue to wait.")
    return gpus_value(needs, fit.gpus)


def _enqueue(planned: start.Planned, needs: Needs) -> start.Planned:
    queue = QueueDir()
    with queue.locked():
        queue.append(Entry(kind="run", name=planned.run.name, needs=needs))
        queue.ensure_runner()
        if lack := waits_for("run", planned.run.name):
            planned.notices.append(f"{planned.run.name} waits for {lack}. See `rlaunch queue`.")
    return planned


def up(request: start.Request, dry_run: bool = False, queued: bool = False, pooled: bool = False) -> start.Planned:
    """`start.up`, with `--queue` and `--gpus auto`."""
    profile, environ = request.profile, request.environ
    check_mode(profile, request.mode, queued)
    if _waits_here(request.mode, queued):
        # Left alone, a script would start a thread for every core, and it is counted at one.
        request = dataclasses.replace(request, profile=replace(profile, threads=profile.threads or 1))
        if dry_run:
            needs_of(request.profile, environ, pooled)
            return start.up(request, dry_run)
        request.profile = with_parent(request.profile, environ, request.cwd)
        needs = needs_of(request.profile, environ, pooled)
        return _enqueue(start.up(request, hold=True), needs)
    if not parse_auto(profile.gpus):
        return start.up(request, dry_run)
    with (queue := QueueDir()).locked():
        given = _free_gpus(queue, profile, environ)
        planned = start.up(dataclasses.replace(request, profile=replace(profile, gpus=given)), dry_run)
        if not dry_run:
            remember_auto(planned.run, profile, given)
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
    from rlaunch.launch import resuming

    go_on = partial(resuming.resume, run, mode=mode, trust=trust, announce=announce)
    if is_live(run):
        return go_on(changes)  # which says why it cannot
    environ, profile = plan.caller_environ(), amend(asked_profile(run), changes)
    effective_mode = mode or run.manifest().mode
    check_mode(profile, effective_mode, queued)

    def with_settings(gpus: str | None, threads: int | None = None) -> list[Override]:
        return [*changes, *flag_overrides({"--gpus": ("gpus", gpus), "--queue": ("threads", threads)})]

    if _waits_here(effective_mode, queued):
        needs = needs_of(profile, environ)
        asked = ",".join(split_list(profile.gpus or "")) or None
        return _enqueue(go_on(with_settings(asked, profile.threads or 1), hold=True), needs)
    if not parse_auto(profile.gpus):
        return go_on(changes)
    with (queue := QueueDir()).locked():
        given = _free_gpus(queue, profile, environ)
        planned = go_on(with_settings(given))
        remember_auto(run, profile, given)
    return planned
