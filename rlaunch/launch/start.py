"""`up`: write the plan into a run directory, and hand it to a keeper."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.config.notify import check_tracker, hide_hooks
from rlaunch.config.placeholders import overlay
from rlaunch.config.schema import Profile
from rlaunch.config.stored import store_profile, stored_profile
from rlaunch.launch import agent_class, memory, notifier, plan, warm_start
from rlaunch.launch.agent_packages import require_agent_packages
from rlaunch.launch.executors import choose_mode, executor_for
from rlaunch.launch.shutdown import exclusively
from rlaunch.launch.snapshot import results, tracking, working_copy
from rlaunch.launch.snapshot.record import Snapshot, digest_of
from rlaunch.machine.ports import Ports
from rlaunch.machine.python import describe
from rlaunch.runs import home
from rlaunch.runs.files import try_lock
from rlaunch.runs.liveness import Identity
from rlaunch.runs.presence import is_queued
from rlaunch.runs.records import Launch, Manifest, Member, Mode, Node, Process, Progress
from rlaunch.runs.rollback import undo_failed_resume
from rlaunch.runs.rundir import RunDir

HIDDEN = "<hidden>"


@dataclass
class Planned:
    run: RunDir
    manifest: Manifest
    profile: Profile
    processes: list[Process]
    notices: list[str]


@dataclass
class Request:
    """What `up` was asked for."""

    profile: Profile
    profile_name: str
    name: str | None = None
    mode: str | None = None
    log_dir: Path | None = None
    source: RunDir | None = None
    command: list[str] = field(default_factory=lambda: ["rlaunch", *sys.argv[1:]])
    environ: dict[str, str] = field(default_factory=plan.caller_environ)
    cwd: str = field(default_factory=os.getcwd)
    code: Path | None = None  # a folder that `Snapshot.write` made
    labels: list[str] = field(default_factory=list)
    is_numbered: bool = False  # if its name is taken
    original: RunDir | None = None  # of a rerun
    # These go into the manifest as they are.
    sweep: str | None = None
    after: str | None = None
    after_dir: str | None = None
    rerun_of: str | None = None


def _git_commit(folder: str) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip() or None


def launch_record(
    run: RunDir, profile: Profile, command: list[str], cwd: str, environ: Mapping[str, str], since: Progress
) -> Launch:
    assert profile.python
    words = hide_hooks(command, HIDDEN)
    words = [
        f"{name}={HIDDEN}" if (name := word.partition("=")[0]) in profile.environ and "=" in word else word
        for word in words
    ]
    return Launch(
        command=[re.sub(r"(?is)(environ[.=][^=]*=?).*", rf"\1{HIDDEN}", word) for word in words],
        time=time.time(),
        host=socket.gethostname(),
        dir=str(run.path),
        python=profile.python,
        packages=describe(profile.python, environ).packages(),
        git_commit=_git_commit(cwd),
        launcher=Identity.own(),
        first_step=since.step,
        first_seconds=since.seconds,
        inodes=home.inodes(run),
    )


def _in_copy(processes: list[Process], manifest: Manifest) -> list[Process]:
    if not (manifest.frozen_code and manifest.working_copy):
        return processes
    return working_copy.into_copy(processes, Snapshot.open(Path(manifest.frozen_code)).code, manifest.working_copy)


def plan_run(run: RunDir, manifest: Manifest, profile: Profile, caller: dict[str, str], notices: list[str]) -> Planned:
    """All that the manifest repeats from the profile is set here, so that a change to any key takes effect."""
    assert profile.seed is not None
    check_tracker(profile.notify)
    if new_ports := [name for name in plan.port_names(profile) if name not in manifest.ports]:  # after `scale`
        with Ports(profile.ports) as ports:
            manifest = replace(manifest, ports=manifest.ports | ports.choose(new_ports))
    planner = plan.Planner(profile, run, manifest, caller, notices)
    processes = planner.plan()
    host = {"0.0.0.0": socket.gethostname()}.get(profile.tensorboard_host, profile.tensorboard_host)
    script_timeout = profile.metrics.stall_timeout if profile.metrics else None
    manifest = replace(
        manifest,
        steps=profile.steps,
        seed=profile.seed,
        time_limit=profile.time_limit,
        built_in=profile.built_in,
        task=plan.workload_of(profile).task(),
        return_tag=profile.metrics.tag if profile.metrics else None,
        stall_timeout=profile.supervision.stall_timeout if profile.built_in else script_timeout,
        members=[
            Member(p.name, p.main, p.optional, planner.nodes.get(p.name, 0), p.name in planner.pinned, p.independent)
            for p in processes
        ],
        tensorboard=f"http://{host}:{manifest.ports['tb']}" if "tb" in manifest.ports else None,
    )
    if profile.notify.on_stall and manifest.stall_timeout is None:
        notices.append("notify.on_stall will never run: a stall is seen only in a profile with `metrics`.")
    return Planned(run, manifest, profile, _in_copy(processes, manifest), notices)


@contextmanager
def planned_with_ports(
    run: RunDir, manifest: Manifest, profile: Profile, caller: dict[str, str], notices: list[str], starts_now: bool
) -> Iterator[tuple[Planned, Ports]]:
    """The ports are held until the block ends. Only a run that `starts_now` must find room on the machine."""
    executor = executor_for(manifest.mode)
    with Ports(profile.ports, manifest.ports, insist=starts_now and not executor.on_cluster) as ports:
        manifest = replace(manifest, ports=ports.choose(plan.port_names(profile)))
        yield plan_run(run, executor.fit(manifest, profile, notices, starts_now), profile, caller, notices), ports


def store(planned: Planned) -> None:
    store_profile(planned.run, planned.profile)
    for process in planned.processes:
        planned.run.spec(process.name).write(process)
    planned.run.manifest_file.write(planned.manifest)


def _enter_copy(planned: Planned, folder: Path) -> None:
    """Frozen code runs in a working copy. What an earlier step of a chain has made is part of its input."""
    snapshot, manifest = Snapshot.open(folder), planned.manifest
    base = working_copy.enter(planned.run, snapshot, hides_later_source=manifest.after_dir is None)
    now = snapshot.digest_now(planned.notices)
    code = manifest.code if now == snapshot.code.digest else digest_of([manifest.code, now])
    planned.manifest = replace(manifest, working_copy=base, code=code)
    planned.processes = _in_copy(planned.processes, planned.manifest)
    store(planned)


def _execute(planned: Planned, caller: dict[str, str], ports: Ports) -> None:
    run, tokens = planned.run, [token.fileno() for token in ports.tokens]
    notifier.watch(run)
    try:
        if planned.manifest.frozen_code:
            _enter_copy(planned, Path(planned.manifest.frozen_code))
        executor_for(planned.manifest.mode).start(run, planned.manifest, planned.profile, caller, tokens)
    except RunError as error:
        working_copy.leave(run)
        if isinstance(error, TryLater) and is_queued(run):
            raise
        run.forget_secrets()
        run.end("failed", str(error))
        undo_failed_resume(run)
        raise


def hand_over(planned: Planned, caller: dict[str, str], ports: Ports, hold: bool) -> None:
    """Call `RunDir.prepare_launch` first. With `hold`, the run is left queued for `release`."""
    run = planned.run
    run.caller_environ.write(caller)
    run.token.write(secrets.token_hex(32))
    if hold:
        run.queued_mark.touch()
    store(planned)
    run.outcome.remove()
    notifier.subscribe(run, planned.manifest, planned.profile.notify, overlay(caller, planned.profile.environ, {}))
    if not hold:
        _execute(planned, caller, ports)


def _first_manifest(run: RunDir, request: Request, profile: Profile, mode: Mode) -> Manifest:
    assert profile.seed is not None
    return Manifest(
        id=secrets.token_hex(8),
        name=run.path.name,
        profile=request.profile_name,
        mode=mode,
        cwd=request.cwd,
        seed=profile.seed,
        built_in=profile.built_in,
        ports={},
        sweep=request.sweep,
        after=request.after,
        after_dir=request.after_dir,
        rerun_of=request.rerun_of,
        launches=[launch_record(run, profile, request.command, request.cwd, request.environ, Progress())],
    )


def _with_variables(
    manifest: Manifest, profile: Profile, snapshot: Snapshot | None, caller: Mapping[str, str]
) -> tuple[Manifest, dict[str, str]]:
    """Also returns the shell's variables that the code reads, which only the run's private folder may hold."""
    given = dict(profile.environ)
    for name, process in profile.processes.items():
        given |= {f"{name}.{variable}": value for variable, value in process.environ.items()}
    lists = {name: os.pathsep.join(value) for name, value in given.items() if isinstance(value, tuple)}
    words = [*plan.workload_of(profile).code_words(), *lists.values()]
    read = tracking.variables_read(snapshot, words, {k: v for k, v in caller.items() if k not in given or k in lists})
    texts = {name: value for name, value in given.items() if isinstance(value, str)}
    shown = tracking.public_variables(read | texts | {name: read.get(name, "") + text for name, text in lists.items()})
    for name, value in shown.items() if manifest.launches[-1].first_step else ():
        was = manifest.variables.get(name, "")
        shown[name] = was if was.rpartition(">")[2] == value else f"{was}>{value}"
    return replace(manifest, variables=shown), read


def keep_code(
    run: RunDir,
    manifest: Manifest,
    profile: Profile,
    caller: Mapping[str, str],
    code: Path | None,
    hold: bool,
    notices: list[str],
) -> tuple[Manifest, dict[str, str]]:
    """Store the code that this launch runs: the snapshot in `code`, or else today's. One that has to wait is frozen.

    A run that has worked with two versions of its code is like no run that has had one.
    """
    snapshot = Snapshot.open(code) if code else plan.snapshot_of([profile], manifest.cwd, caller)
    manifest, variables = _with_variables(manifest, profile, snapshot, caller)
    manifest, has_worked = replace(manifest, frozen_code=None, working_copy=None), manifest.launches[-1].first_step > 0
    if snapshot is None:
        return manifest, variables
    folder, is_new = tracking.keep_version(run, snapshot)
    digest = manifest.code if manifest.code and has_worked else snapshot.code.digest
    if is_new and has_worked:
        notices.append(f"The code has changed since the run began. Both versions are kept in {run.code}.")
        digest = digest_of([manifest.code, snapshot.code.digest])
    waits = hold or executor_for(manifest.mode).on_cluster
    # Libraries that were sent from another machine are not installed here, and only a copy leads to them.
    is_frozen = code or waits or (snapshot.code.is_sent and snapshot.code.libraries)
    if not code:
        notices += snapshot.limits_of_freezing() if is_frozen else [f"{one}." for one in snapshot.code.problems]
    launch = manifest.launches[-1]
    if snapshot.code.commit and not (launch.git_commit or "").startswith(snapshot.code.commit):
        launch = replace(launch, git_commit=snapshot.code.commit)
    launches = [*manifest.launches[:-1], launch]
    return replace(manifest, launches=launches, code=digest, frozen_code=str(folder) if is_frozen else None), variables


def up(request: Request, dry_run: bool = False, hold: bool = False) -> Planned:
    caller, notices = request.environ, list[str]()
    if request.name is not None:
        home.check_name(request.name)
    profile = request.profile if dry_run else agent_class.with_parent(request.profile, caller, request.cwd)
    notices += agent_class.dry_run_notices(profile)
    profile = plan.resolve(profile, caller, request.cwd)
    naming = (
        request.name or home.tidy_name(request.profile_name),
        request.log_dir,
        request.is_numbered or not request.name,
    )
    if request.source:
        warm_start.check_source(request.source, profile)
    mode = choose_mode(request.mode, notices)
    run = home.next_run(*naming) if dry_run else home.claim_run(*naming)
    try:
        manifest = _first_manifest(run, request, profile, mode)
        if not dry_run:
            if request.labels:
                run.labels.write(list(dict.fromkeys(request.labels)))
            if request.source:
                manifest = replace(manifest, source=warm_start.copy_checkpoint(request.source, run, notices))
            if request.original and request.original.inherited_checkpoint.exists():
                run.checkpoints.mkdir()
                shutil.copyfile(request.original.inherited_checkpoint, run.inherited_checkpoint)
                manifest = replace(manifest, source=request.original.manifest().source)
            manifest, variables = keep_code(run, manifest, profile, caller, request.code, hold, notices)
        with planned_with_ports(run, manifest, profile, caller, notices, not (dry_run or hold)) as (planned, ports):
            if not dry_run:
                require_agent_packages(planned.profile, planned.processes[0].env)
                run.prepare_launch()
                run.variables.write(variables)
                if request.original and not request.sweep:  # a retry is meant to take the place of a failure
                    results.set_aside(results.written_by(request.original), request.original, run, notices)
                hand_over(planned, caller, ports, hold)
    except BaseException:
        if not dry_run and not run.keeper_lock.exists():
            home.delete_run(run)
        raise
    return planned


def release(run: RunDir, gpus: str | None = None) -> Planned:
    """Start a queued run. If this process is killed on the way, the run is either started or still queued."""
    with exclusively(run, patience=10):
        # A keeper that an earlier caller started holds this lock before it has written its record.
        if not is_queued(run) or not (lock := try_lock(run.keeper_lock)):
            raise UserError(f"{run.name} is no longer queued.")
        lock.close()
        if not is_queued(run):
            raise UserError(f"{run.name} is no longer queued.")
        try:
            manifest, caller, notices = run.manifest(), run.caller_environ.require(), list[str]()
            profile = stored_profile(run, with_environ=True)
            profile = replace(profile, gpus=profile.gpus if gpus is None else gpus)
            packages = describe(str(profile.python), caller).packages()
            launch = replace(manifest.launches[-1], time=time.time(), launcher=Identity.own(), packages=packages)
            manifest = replace(manifest, launches=[*manifest.launches[:-1], launch], working_copy=None)
            with planned_with_ports(run, manifest, profile, caller, notices, starts_now=True) as (planned, ports):
                store(planned)
                _execute(planned, caller, ports)
        except TryLater:
            raise
        except (UserError, OSError) as error:
            run.forget_secrets()
            run.end("failed", f"it could not start: {error}")
            undo_failed_resume(run)
            notifier.note_end(run)
            raise
    return planned


def settle_on(run: RunDir, nodes: list[Node], cores: int) -> None:
    """On a job's first node, each time that it starts: plan for the nodes that Slurm gave."""
    manifest, profile, caller = run.manifest(), stored_profile(run, with_environ=True), run.caller_environ.require()
    if shortage := memory.replay_shortage(profile):
        raise RunError(f"{shortage[0]}. Raise slurm.memory, or add --set replay.capacity={shortage[1]}")
    launches = manifest.launches
    if run.keeper.read():  # it was requeued
        since = warm_start.saved_progress(run, profile, [])
        warm_start.go_back_to(run, since, len(launches))
        launch = launch_record(run, profile, ["scontrol", "requeue"], manifest.cwd, caller, since)
        launches = [*launches, replace(launch, inodes=launches[-1].inodes, trusted=launches[-1].trusted)]
    run.forget_processes()
    with Ports(profile.ports, manifest.ports) as ports:
        chosen = ports.choose(plan.port_names(profile))
        manifest = replace(manifest, nodes=nodes, cores=cores, ports=chosen, launches=launches)
        store(plan_run(run, manifest, profile, caller, []))
