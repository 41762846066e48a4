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
from rlaunch.launch.snapshot.keeping import freeze, keep_code
from rlaunch.launch.snapshot.record import digest_of
from rlaunch.launch.start import Planned, hand_over, launch_record, planned_with_ports
from rlaunch.runs import home
from rlaunch.runs.records import Manifest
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


def _with_code(
    run: RunDir, manifest: Manifest, profile: Profile, code: Path | None, hold: bool, notices: list[str]
) -> Manifest:
    """A run that has run two versions of the code is like no run that has run one."""
    folder = run.code / f"launch-{len(manifest.launches)}"
    frozen = code or (freeze(profile, manifest.cwd, folder, notices) if hold else None)
    digest = keep_code(profile, manifest.cwd, frozen, folder, notices)
    has_worked = manifest.launches[-1].first_step > 0
    if digest == manifest.code and frozen != folder:
        shutil.rmtree(folder, ignore_errors=True)
    elif digest != manifest.code and manifest.code and has_worked:
        notices.append(f"The code has changed since the run began. Both versions are kept in {run.code}.")
        digest = digest_of([manifest.code, digest])
    return replace(manifest, code=digest, frozen_code=str(frozen) if frozen else None)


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
        if profile.steps != before.steps and profile.target_return == before.target_return and warm_start.is_done(run):
            profile = replace(profile, target_return=None)  # or it would finish again at once
        run.end("stopped" if status.state == "stopped" else "failed", status.reason or "")
        end_processes(run)  # whatever a crash left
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
        manifest = _with_code(run, manifest, profile, code, hold, notices)
        with planned_with_ports(run, manifest, profile, caller, notices, starts_now=not hold) as (planned, ports):
            announce(planned)
            run.prepare_launch()
            run.before_resume.write(earlier)
            warm_start.go_back_to(run, since, len(manifest.launches) - 1)
            hand_over(planned, caller, ports, hold)
    return planned
