"""Changing some processes of a live run while the others go on: `restart`, `stop` and `scale`."""

import re
import secrets
from typing import Literal

from msgspec.structs import replace

from rlaunch.common.errors import UserError, suggest
from rlaunch.config.stored import stored_profile
from rlaunch.launch.executors import executor_for
from rlaunch.launch.shutdown import exclusively
from rlaunch.launch.start import Planned, plan_run, store
from rlaunch.runs.presence import is_queued
from rlaunch.runs.records import Request
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live


def choose(run: RunDir, names: list[str]) -> list[str]:
    """The processes that these names mean. `actor` means all of `actor-0`, `actor-1` and so on."""
    known, chosen = [member.name for member in run.manifest().members], list[str]()
    for name in names:
        found = [name] if name in known else [it for it in known if re.fullmatch(rf"{re.escape(name)}-\d+", it)]
        if not found:
            raise UserError(f"{run.name} has no process named '{name}'. {suggest(name, known)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _ask(run: RunDir, names: list[str], action: Literal["restart", "stop"]) -> None:
    chosen = choose(run, names)
    if not is_live(run) or run.outcome.exists():
        raise UserError(f"{run.name} has ended. To start it again: rlaunch resume {run.name}")
    if not run.keeper.exists():
        raise UserError(f"{run.name} has not started yet. To cancel it: rlaunch down {run.name}")
    for name in chosen:
        run.request(name).write(Request(secrets.token_hex(8), action))


def restart(run: RunDir, names: list[str]) -> None:
    """Ask their supervisors, wherever they are, to stop these and start them with today's code."""
    _ask(run, names, "restart")


def stop(run: RunDir, names: list[str]) -> None:
    _ask(run, names, "stop")


def scale(run: RunDir, workers: int) -> Planned:
    """New workers get the environment that the run started with, not this shell's."""
    with exclusively(run):
        manifest, caller = run.manifest(), run.caller_environ.read()
        if caller is None or not is_live(run):
            raise UserError(f"{run.name} has ended. Use `rlaunch resume {run.name} --workers {workers}`.")
        if is_elsewhere(run) or is_queued(run):
            raise UserError(f"{run.name} is queued, or live on another machine. Scale it once it runs, where it runs.")
        profile = replace(stored_profile(run, with_environ=True), workers=workers)
        if not profile.built_in and all(p.count != "{workers}" for p in profile.processes.values()):
            raise UserError('No process of this run has `count: "{workers}"`, so there is nothing to scale.')
        planned = plan_run(run, manifest, profile, caller, [])
        store(planned)
        kept = {process.name for process in planned.processes}
        _dismiss(run, [member.name for member in manifest.members if member.name not in kept])
    return planned


def _dismiss(run: RunDir, names: list[str]) -> None:
    for name in names:
        run.spec(name).remove()
    if names:
        executor_for(run.manifest().mode).remove_processes(run, names)
    for name in names:
        run.record(name).remove()
        run.heartbeat(name).remove()
        run.request(name).remove()
