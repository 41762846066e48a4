"""Launching a stored run again: `resume` goes on from where it was saved, and `rerun` repeats it as a new run."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError, some
from rlaunch.config.load import Override, amend
from rlaunch.config.schema import Profile
from rlaunch.config.stored import lost_variables, stored_profile
from rlaunch.launch import foreign, notifier, plan, warm_start
from rlaunch.launch.executors import choose_mode
from rlaunch.launch.shutdown import end_processes, exclusively
from rlaunch.launch.snapshot import results, tracking, working_copy
from rlaunch.launch.snapshot.listing import SENT_RECORD, folder_with
from rlaunch.launch.snapshot.record import Snapshot
from rlaunch.launch.start import Planned, Request, hand_over, keep_code, launch_record, planned_with_ports
from rlaunch.machine.python import describe
from rlaunch.runs import home
from rlaunch.runs.records import Launch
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


def _require_variables(run: RunDir, profile: Profile, caller: Mapping[str, str]) -> None:
    """A run's `environ` does not travel with its folder."""
    given = {*caller, *profile.environ, *(name for process in profile.processes.values() for name in process.environ)}
    if lost := [name for name in lost_variables(run) if name not in given]:
        raise UserError(
            f"{run.name} had the variables {some(lost)}, whose values stayed with whoever made it. "
            f"Export them, or add --set environ.{lost[0]}=VALUE."
        )


def _met_target(run: RunDir, profile: Profile) -> bool:
    last = run.progress.read()
    if profile.target_return is None or last is None or not warm_start.is_done(run):
        return False
    is_early = profile.steps is None or last.step < profile.steps
    return is_early or (last.mean_return is not None and last.mean_return >= profile.target_return)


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
        if trusted:
            _require_variables(run, profile, caller)
        warm_start.check_resume(run, before, profile)
        in_project = results.written_by(run) if warm_start.is_done(run) else []
        has_result = _has_result(run, profile)
        if has_result and run.output != run.path and profile == plan.resolve(before, caller):
            raise UserError(
                f"{run.name} has finished, and starting it again would replace its result. Repeat it as a new run with "
                f"`rlaunch rerun {run.name}`, or extend it by changing a setting, such as --steps."
            )
        if profile.steps != before.steps and profile.target_return == before.target_return and _met_target(run, before):
            notices.append(f"target_return ({profile.target_return}) is dropped, or the run would finish at once.")
            profile = replace(profile, target_return=None)
        run.end("stopped" if status.state == "stopped" else "failed", status.reason or "")
        end_processes(run)  # whatever a crash left
        working_copy.leave(run)
        results.keep_replaced(run)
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
            results.set_aside(in_project, run, run, notices)
            run.before_resume.write(earlier)
            warm_start.go_back_to(run, since, len(manifest.launches) - 1)
            hand_over(planned, caller, ports, hold)
    return planned


def _as_it_was(run: RunDir, code: Path | None, profile: Profile, notices: list[str]) -> dict[str, str]:
    """Today's shell, with the variables that the run's code reads as they were then."""
    caller = plan.caller_environ()
    if (then := run.variables.read() if is_trusted(run) else None) is None:
        return caller
    now = tracking.variables_read(Snapshot.open(code) if code else None, plan.workload_of(profile).code_words(), caller)
    if ignored := [name for name, value in (now | then).items() if caller.get(name, value) != then.get(name)]:
        notices.append(
            f"{some(ignored)}: taken as {run.name} had it, and not from this shell. "
            f"To change one, add --set environ.{ignored[0]}=VALUE."
        )
    return {name: value for name, value in caller.items() if name not in now} | then


def rerun_request(
    run: RunDir, profile: Profile, changes: list[Override], latest_code: bool, trust: bool, notices: list[str]
) -> Request:
    """A new run like `run`, whose settings are `profile`. A retry with the same settings joins its sweep."""
    manifest, kept, trusted = run.manifest(), tracking.versions(run), trust or is_trusted(run)
    if not trusted:
        try:
            profile = foreign.harmless_profile(run)
        except UserError as error:
            raise UserError(str(error).replace("rlaunch resume ", "rlaunch rerun ")) from None
    if manifest.source and not run.inherited_checkpoint.exists():
        raise UserError(f"The weights that {run.name} began with are gone. Start anew, with `rlaunch up --from RUN`.")
    code = kept[-1] if kept and trusted and not latest_code else None
    if code and manifest.code != Snapshot.open(code).code.digest:
        notices.append(f"{run.name} ran more than one version of its code. This is the last that it kept.")
    if manifest.code and not (kept or latest_code):
        raise UserError(f"{run.name} no longer has its code, in {run.code}. Add --latest-code to run today's.")
    if manifest.built_in and profile.python and not os.path.exists(profile.python):
        profile = replace(profile, python=None)
    # On a host, the latest code is what has just been sent, into a folder of its own.
    is_sent_anew = (
        latest_code and kept and Snapshot.open(kept[-1]).code.is_sent and folder_with([SENT_RECORD], os.getcwd())
    )
    keeps_folder = trusted and not is_sent_anew and (code or os.path.isdir(manifest.cwd))
    if not (keeps_folder or manifest.built_in or is_sent_anew):
        raise UserError(f"{manifest.cwd}, where {run.name} was started, is gone. Leave out --latest-code.")
    amended = amend(profile, changes)
    if trusted:
        _require_variables(run, amended, os.environ)
    is_retry = trusted and not changes and not warm_start.is_done(run)
    is_elsewhere = is_trusted(run) and not run.path.is_relative_to(home.home())
    return Request(
        amended,
        manifest.profile,
        name=home.tidy_name(re.sub(r"-rerun(-\d+)?$", "", run.path.name)) + "-rerun",
        is_numbered=True,
        mode=manifest.mode,
        log_dir=run.path.parent if is_elsewhere else None,
        environ=_as_it_was(run, kept[-1] if kept else None, profile, notices),
        cwd=manifest.cwd if keeps_folder else os.getcwd(),
        code=code,
        labels=run.labels.read() or [],
        original=run,
        sweep=manifest.sweep if is_retry else None,
        after_dir=manifest.after_dir,
        rerun_of=run.name,
    )


def package_changes(before: Launch, was_chosen: str | None, planned: Planned, environ: Mapping[str, str]) -> list[str]:
    """Such as `torch 2.3.0 -> 2.4.1`. An interpreter that a wrapper chose is asked again, if it is still there."""

    def changes(python: str, then: dict[str, str]) -> Iterator[str]:
        is_planned = Path(python).parent == Path(was_chosen or python).parent or not os.path.exists(python)
        now = planned.manifest.launches[-1].packages if is_planned else describe(python, environ).packages()
        for name in sorted(then.keys() | now.keys()):
            if then.get(name) != now.get(name):
                yield f"{name} {then.get(name, 'absent')} -> {now.get(name, 'absent')}"

    pythons = {before.python: before.packages, **before.other_pythons}
    return list(dict.fromkeys(change for python, then in pythons.items() for change in changes(python, then)))
