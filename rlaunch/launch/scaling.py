"""`scale`: plan a live run anew with another number of workers."""

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.launch.executors import executor_for
from rlaunch.launch.shutdown import exclusively
from rlaunch.launch.start import Planned, plan_run, store
from rlaunch.runs.presence import is_queued
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live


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
    grace = max((run.spec(name).require().stop_timeout for name in names), default=0)
    for name in names:
        run.spec(name).remove()
    if names:
        executor_for(run.manifest().mode).remove_processes(run, names, grace)
    for name in names:
        run.record(name).remove()
        run.heartbeat(name).remove()
