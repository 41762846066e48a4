"""`resume`: launch an ended run again, from where it was last saved."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.load import Override, amend
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import foreign, notifier, plan, warm_start
from rlaunch.launch.executors import choose_mode
from rlaunch.launch.shutdown import end_processes, exclusively
from rlaunch.launch.snapshot import working_copy
from rlaunch.launch.start import Planned, hand_over, keep_code, launch_record, planned_with_ports
from rlaunch.runs import home
from rlaunch.runs.rollback import note_before_resume, restore_outcome
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status
from rlaunch.runs.trust import is_trusted


def _refuse_if_live(run: RunDir) -> None:
    status = read_status(run)
    if status.state == "elsewhere":
        raise UserError(f"{run.name} is live on {status.host}. Stop it first: `rlaunch down {run.name}`.")
    if not status.has_ended:
        raise UserError(f"{run.name} is still going. See it with `rlaunch attach {run.name}`.")


def _has_result(run: RunDir, profile: Profile) -> bool:
    """Whether starting the user's scripts again could replace what they have finished."""
    if profile.built_in or not warm_start.is_done(run):
        return False
    return run.metrics.exists() or (run.output != run.path and run.output.is_dir() and any(run.output.iterdir()))


def _keep_result(run: RunDir, launch: int, notices: list[str]) -> None:
    """The script may load its checkpoint and go on, or begin again over it. Only the script knows."""
    if run.metrics.exists():
        shutil.copyfile(run.metrics, run.earlier_curve(launch))
    if run.output != run.path and any(run.output.iterdir()):
        kept = run.output.with_name(f"output-before-resume-{launch}")
        shutil.copytree(run.output, kept, symlinks=True, dirs_exist_ok=True)
        notices.append(f"The finished result is kept in {kept}.")


def resume(
    run: RunDir,
    changes: list[Override],
    mode: str | None = None,
    *,
    hold: bool = False,
    environ: dict[str, str] | None = None,
    code: Path | None = None,
    trust: bool = False,
    announce: Callable[[Planned], object] = id,
) -> Planned:
    """It runs the user's code as it is now, or the frozen `code`. `announce` gets the plan before anything starts."""
    caller, notices = plan.caller_environ() if environ is None else environ, list[str]()
    _refuse_if_live(run)
    trusted = trust or is_trusted(run) or foreign.is_own_copy(run)
    before = stored_profile(run, with_environ=True) if trusted else foreign.harmless_profile(run)
    if not is_trusted(run):
        notices += foreign.hook_notices(run, trusted)
    with exclusively(run):
        _refuse_if_live(run)
        notifier.note_end(run)
        restore_outcome(run)
        manifest, status = run.manifest(), read_status(run)
        if before.python and not os.path.exists(before.python) and not is_trusted(run):  # that of another machine
            before = replace(before, python=None)
        profile = plan.resolve(amend(before, changes), caller)
        warm_start.check_resume(run, before, profile)
        has_result = _has_result(run, profile)
        if has_result and profile == plan.resolve(before, caller):
            raise UserError(
                f"{run.name} has finished, and starting it again would replace its result. Repeat it as a new run with "
                f"`rlaunch rerun {run.name}`, or extend it by changing a setting, such as --steps."
            )
        is_extended = profile.steps != before.steps and warm_start.is_done(run)
        if is_extended and profile.target_return is not None and profile.target_return == before.target_return:
            notices.append(f"target_return ({profile.target_return:g}) is dropped, or the run would finish at once.")
            profile = replace(profile, target_return=None)
        run.end("stopped" if status.state == "stopped" else "failed", status.reason or "")
        end_processes(run)  # whatever a crash left
        working_copy.leave(run)
        since = warm_start.resume_point(run, before, profile, notices)
        keeps_folder = trusted and (os.path.isdir(manifest.cwd) or (is_trusted(run) and not manifest.built_in))
        cwd = manifest.cwd if keeps_folder else os.getcwd()
        run, earlier = home.record_run(run), note_before_resume(run)
        launch = replace(launch_record(run, profile, ["rlaunch", *sys.argv[1:]], cwd, caller, since), trusted=trusted)
        manifest = replace(
            manifest,
            id=secrets.token_hex(8),  # a copied directory must not claim its original's processes
            name=run.name if home.is_valid_name(run.name) else home.tidy_name(run.name),
            cwd=cwd,
            mode=choose_mode(mode or manifest.mode, notices),
            launches=[*manifest.launches, launch],
        )
        caller = ((run.variables.read() or {}) if is_trusted(run) else {}) | caller
        manifest, variables = keep_code(run, manifest, profile, caller, code, hold, notices)
        with planned_with_ports(run, manifest, profile, caller, notices, starts_now=not hold) as (planned, ports):
            announce(planned)
            if has_result:
                _keep_result(run, len(manifest.launches) - 1, notices)
            run.prepare_launch()
            run.variables.write(variables)
            run.before_resume.write(earlier)
            warm_start.go_back_to(run, since, len(manifest.launches) - 1)
            hand_over(planned, caller, ports, hold)
    return planned
