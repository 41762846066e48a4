"""Which checks a profile, a run or a sweep gets, and those of a run's state and processes."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

import psutil
from msgspec.structs import replace

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import load
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.doctor import cluster, machine
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.doctor.learning import curve_checks, script_curve_checks
from rlaunch.launch import chosen, start
from rlaunch.launch.executors import executor_for
from rlaunch.machine import gpus, ports
from rlaunch.machine.python import NoInterpreterError
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus, is_live, read_status
from rlaunch.runs.trust import is_trusted

DEFAULT_PROFILE = "pong-feudal"


def _state_checks(run: RunDir, status: RunStatus) -> Iterator[Check]:
    last_error_line = f": {status.error.splitlines()[-1]}" if status.error else ""
    detail = f"{status.state}: {status.reason}{last_error_line}" if status.reason else status.state
    if status.state == "failed":
        yield fail("run", detail, "rlaunch resume RUN  # once the cause is fixed; `rlaunch logs RUN` has more")
    elif status.state == "stalled":
        yield fail("run", "stalled: its steps have stopped advancing", "rlaunch logs RUN --lines 40")
    else:
        yield ok("run", detail)
    if status.has_ended and (left := [process.name for process in status.processes if process.pid]):
        yield fail("leftovers", f"{', '.join(left)} outlived the run", "rlaunch down RUN")


def _process_check(run: RunDir, process: ProcessStatus) -> Check:
    name, spec = f"process {process.name}", run.spec(process.name).read()
    logs = f"rlaunch logs RUN {shlex.quote(process.name)} --lines 40"
    try:
        if process.pid is None or spec is None:
            raise psutil.NoSuchProcess(0)
        program = psutil.Process(process.pid)
        mask, command = program.environ().get(gpus.MASK), program.cmdline() or [program.exe()]
    except psutil.Error:
        return warn(name, f"{process.state}: it {process.cause}", logs) if process.cause else ok(name, process.state)
    first = command[0] if os.path.exists(command[0]) else command[0].partition(" ")[0]  # a title is one long word
    detail = f"pid {process.pid} runs {first} with {gpus.MASK} {'unset' if mask is None else f'= {mask!r}'}"
    detail += f", on {process.device}" if process.device else ""
    if mask != spec.env.get(gpus.MASK):
        detail += f", though it was started with {spec.env.get(gpus.MASK)!r}"
        return warn(name, detail, f"grep -rn {gpus.MASK} {shlex.quote(spec.cwd)}  # a wrapper changes it")
    if process.restarts and process.cause:
        return warn(name, f"{detail}; restarted {process.restarts} time(s), last when it {process.cause}", logs)
    return ok(name, detail)


def _process_checks(run: RunDir, status: RunStatus) -> Iterator[Check]:
    for process in status.processes:
        yield _process_check(run, process)
    held = (
        f"{name} {port}: {ports.holder(port) if ports.has_listener(port) else 'nothing listens'}"
        for name, port in run.manifest().ports.items()
    )
    yield ok("ports", "; ".join(held) or "none are used")


def _profile_checks(profile: Profile, log_dir: Path | None, mode: str | None) -> Iterator[Check]:
    try:
        planned = start.up(start.Request(profile, "doctor", mode=mode, log_dir=log_dir), dry_run=True)
    except NoInterpreterError as error:
        yield fail("python", str(error), "rlaunch doctor PROFILE --python PATH")
        return
    yield from machine.software_checks(planned.profile, planned.processes)
    if executor_for(planned.manifest.mode).on_cluster:
        yield cluster.submission_check(planned)
        yield machine.disk_check(planned.run.path, len(planned.processes))
        return
    yield from machine.tool_checks()
    yield from machine.port_checks(profile.ports, planned.manifest.ports)
    yield machine.core_check(planned.profile)
    yield machine.memory_check(planned.profile, len(planned.processes))
    yield machine.disk_check(planned.run.path, len(planned.processes))


def _progress_checks(run: RunDir, status: RunStatus, profile: Profile) -> Iterator[Check]:
    yield from _state_checks(run, status)
    yield from (curve_checks if profile.built_in else script_curve_checks)(run, profile, status.has_ended)


def _run_checks(run: RunDir, changes: list[load.Override], trust: bool) -> Iterator[Check]:
    status, manifest, profile = read_status(run), run.manifest(), stored_profile(run, with_environ=True)
    yield from _progress_checks(run, status, profile)
    specs = [spec for member in manifest.members if (spec := run.spec(member.name).read())]
    if status.state in ("queued", "elsewhere"):
        return
    if not (trust or is_trusted(run)):
        if status.state != "finished":
            detail = "the run was not made here, so its interpreter and commands were not tried"
            yield warn("trust", detail, "rlaunch doctor RUN --trust  # if you trust where it came from")
    elif not status.has_ended and executor_for(manifest.mode).on_cluster:
        yield from cluster.live_checks(run, status)
        yield machine.disk_check(run.path, len(specs))
    elif not status.has_ended and specs:
        yield from _process_checks(run, status)
        yield from machine.software_checks(profile, specs)
        yield from machine.tool_checks()
        yield machine.core_check(profile)
        yield machine.memory_check(profile, 0)
        yield machine.disk_check(run.path, len(specs))
    elif status.state != "finished":
        with chdir(manifest.cwd if os.path.isdir(manifest.cwd) else "."):
            yield from _profile_checks(load.amend(profile, changes), run.path.parent, manifest.mode)


def _find_run(target: str | None, changes: list[load.Override]) -> RunDir | None:
    """A name can be both a run's and a profile's. Flags that change settings mean the profile."""
    if target is None:
        running = [run for run in home.all_runs() if is_live(run)]
        return running[0] if len(running) == 1 and not changes else None
    if changes and target in load.available():
        return None
    try:
        return home.find_run(target)
    except home.NoSuchRunError:
        return None


def _with_name(check: Check, name: str, is_run: bool) -> Check:
    """With the real name for the words RUN and PROFILE in its fix.

    A run may have had no profile, or one with other settings or in another folder, so it is started again as it was.
    """
    fix = check.fix and (check.fix.replace("rlaunch up PROFILE", "rlaunch rerun RUN") if is_run else check.fix)
    return replace(check, fix=fix and re.sub(r"(?<= )(RUN|PROFILE)\b", lambda _: shlex.quote(name), fix))


def examine(
    target: str | None, changes: list[load.Override], log_dir: Path | None, mode: str | None, trust: bool = False
) -> tuple[str, list[Check]]:
    """What was examined, and the findings."""
    if run := _find_run(target, changes):
        return f"run {run.name}", [_with_name(c, target or run.name, True) for c in _run_checks(run, changes, trust)]
    name = target or DEFAULT_PROFILE
    try:
        path = load.locate(name)
    except UserError:
        known = {*load.available(), *(run.name for run in home.all_runs())}
        raise UserError(f"No run or profile is named '{name}'. {suggest(name, known)}") from None
    try:
        profile = load.load_profile(path, changes, choose=chosen.with_choices)
    except UserError:  # choosing needs a working environment, and the checks will say what it lacks
        profile = load.load_profile(path, changes)
    checks = _profile_checks(profile, log_dir, mode)
    return f"profile {path.stem}", [_with_name(check, name, False) for check in checks]


def examine_sweep(runs: list[RunDir]) -> list[Check]:
    """How each run stands and learns. One with no finding gets one line."""
    checks = []
    for run in runs:
        try:
            found = list(_progress_checks(run, read_status(run), stored_profile(run)))
        except UserError as error:
            checks.append(fail(run.name, str(error), f"rlaunch clean {run.name}"))
            continue
        findings = [_with_name(check, run.name, True) for check in found if check.status != "ok"]
        checks += [replace(check, name=f"{run.name} {check.name}") for check in findings]
        checks += [] if findings else [ok(run.name, found[0].detail)]
    return checks
