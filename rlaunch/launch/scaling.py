"""`scale`: plan a live run anew with another number of workers."""

import time

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.launch.start import Planned, exclusively, plan_run, store
from rlaunch.launch.supervision import process_tree
from rlaunch.runs.records import END_STATES, ProcessRecord
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


def scale(run: RunDir, workers: int) -> Planned:
    """New workers get the environment that the run started with, not this shell's."""
    with exclusively(run):
        manifest, caller = run.manifest(), run.caller_environ.read()
        if caller is None or not is_live(run):
            raise UserError(f"{manifest.name} has ended. Use `rlaunch resume {manifest.name} --workers {workers}`.")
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
    manifest, deadline = run.manifest(), time.monotonic() + grace + 15

    def records() -> list[ProcessRecord]:
        return [record for name in names if (record := run.record(name).read())]

    if manifest.mode == "slurm":  # their supervisors see that the plan has lost them
        while any(record.state not in END_STATES for record in records()) and time.monotonic() < deadline:
            time.sleep(0.2)
    else:
        process_tree.terminate([record.supervisor for record in records()], grace + 15)
        process_tree.sweep(
            lambda: [found for name in names for found in process_tree.find_programs(manifest.id, name)], grace
        )
    for name in names:
        run.record(name).remove()
        run.heartbeat(name).remove()
    if names and (tmux := run.tmux.read()):
        from rlaunch.launch.executors.tmux import close_windows

        close_windows(tmux, names)
