"""Which checks a profile or a run gets."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import load
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.doctor import cluster, hardware, interpreter, live
from rlaunch.doctor.check import Check, fail, ok, warn
from rlaunch.doctor.learning import curve_checks
from rlaunch.doctor.script_curve import script_curve_checks
from rlaunch.launch import start
from rlaunch.launch.executors import executor_for
from rlaunch.machine.python import NoInterpreterError
from rlaunch.runs import home
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, is_live, read_status
from rlaunch.runs.trust import is_trusted

DEFAULT_PROFILE = "pong-feudal"


def _script_checks(python: str, processes: list[Process]) -> Iterator[Check]:
    problems = {}
    for process in processes:
        program, script = process.argv[0], interpreter.script_of(process)
        if not shutil.which(
            os.path.join(process.cwd, program) if "/" in program else program, path=process.env["PATH"]
        ):
            problems[program] = f"{process.name} runs '{program}', which is not an executable program"
        elif program == python and script and not script.exists():
            problems[str(script)] = f"{process.name} runs {script}, which does not exist"
    for path, problem in problems.items():
        yield fail("command", problem, f"ls -l {shlex.quote(path)}  # then correct `command` or `cwd`")


def _software_checks(profile: Profile, processes: list[Process], version: str) -> Iterator[Check]:
    python, needed = str(profile.python), [process for process in processes if not process.optional]
    if profile.built_in and tuple(map(int, version.split(".")[:2])) < (3, 11):
        yield fail(
            "python",
            f"{python} is Python {version}; the agents need 3.11",
            "rlaunch up PROFILE --python PATH",
        )
        return
    yield ok("python", f"{python} (Python {version})")
    sample = max(needed, key=lambda p: (bool(p.env.get("CUDA_VISIBLE_DEVICES")), p.name == "learner" or not p.main))
    modules = interpreter.TRAINING_MODULES
    if not profile.built_in:
        yield from _script_checks(python, needed)
        scripts = dict.fromkeys(interpreter.script_of(p) for p in needed if p.argv[0] == python)
        modules = list(dict.fromkeys(name for s in scripts if s for name in interpreter.script_imports(s)))
    answers = interpreter.ask(python, sample, modules)
    packages = list(interpreter.package_checks(python, answers))
    yield from packages
    if profile.built_in and all(check.status == "ok" for check in packages):
        yield interpreter.environment_check(python, sample, profile)
    wanted = bool(profile.gpus) or profile.device == "cuda" or any(p.gpus for p in profile.processes.values())
    if sample.gpus is None:  # a login node's GPUs say nothing of those that Slurm will give
        yield hardware.gpu_check(python, sample.env, answers.get("cuda"), wanted)


def _profile_checks(profile: Profile, log_dir: Path | None, mode: str | None) -> Iterator[Check]:
    try:
        planned = start.up(start.Request(profile, "doctor", mode=mode, log_dir=log_dir), dry_run=True)
    except NoInterpreterError as error:
        yield fail("python", str(error), "rlaunch doctor PROFILE --python PATH")
        return
    version = planned.manifest.launches[-1].packages["python"]
    yield from _software_checks(planned.profile, planned.processes, version)
    if executor_for(planned.manifest.mode).on_cluster:
        yield cluster.submission_check(planned)
        yield hardware.disk_check(planned.run.path, len(planned.processes))
        return
    yield from hardware.tool_checks()
    yield from hardware.port_checks(profile.ports, planned.manifest.ports)
    yield hardware.core_check(planned.profile)
    yield hardware.memory_check(planned.profile, len(planned.processes))
    yield hardware.disk_check(planned.run.path, len(planned.processes))


def _progress_checks(run: RunDir, status: RunStatus, profile: Profile) -> Iterator[Check]:
    yield from live.state_checks(run, status)
    yield from curve_checks(run, profile) if profile.built_in else script_curve_checks(run, profile, status.has_ended)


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
        yield hardware.disk_check(run.path, len(specs))
    elif not status.has_ended and specs:
        yield from live.process_checks(run, status)
        yield from _software_checks(profile, specs, manifest.launches[-1].packages["python"])
        yield from hardware.tool_checks()
        yield hardware.core_check(profile)
        yield hardware.memory_check(profile, 0)
        yield hardware.disk_check(run.path, len(specs))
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


def _with_names(check: Check, names: dict[str, str]) -> Check:
    """With real names for the words RUN and PROFILE in its fix."""
    fix = check.fix and re.sub(r"(?<= )(RUN|PROFILE)\b", lambda match: shlex.quote(names[match[0]]), check.fix)
    return replace(check, fix=fix)


def examine(
    target: str | None, changes: list[load.Override], log_dir: Path | None, mode: str | None, trust: bool = False
) -> tuple[str, list[Check]]:
    """What was examined, and the findings."""
    if run := _find_run(target, changes):
        subject, checks = f"run {run.name}", list(_run_checks(run, changes, trust))
        names = {"RUN": target or run.name, "PROFILE": run.manifest().profile}
    else:
        try:
            path = load.locate(target or DEFAULT_PROFILE)
        except UserError:
            known = {*load.available(), *(run.name for run in home.all_runs())}
            raise UserError(f"No run or profile is named '{target}'. {suggest(target or '', known)}") from None
        subject, checks = (
            f"profile {path.stem}",
            list(_profile_checks(load.load_profile(path, changes), log_dir, mode)),
        )
        names = {"PROFILE": target or DEFAULT_PROFILE}
    return subject, [_with_names(check, names) for check in checks]


def examine_sweep(runs: list[RunDir]) -> list[Check]:
    """How each run stands and learns. One with no finding gets one line."""
    checks = []
    for run in runs:
        try:
            found = list(_progress_checks(run, read_status(run), stored_profile(run)))
            names = {"RUN": run.name, "PROFILE": run.manifest().profile}
        except UserError as error:
            checks.append(fail(run.name, str(error), f"rlaunch clean {run.name}"))
            continue
        findings = [_with_names(check, names) for check in found if check.status != "ok"]
        checks += [replace(check, name=f"{run.name} {check.name}") for check in findings]
        checks += [] if findings else [ok(run.name, found[0].detail)]
    return checks
