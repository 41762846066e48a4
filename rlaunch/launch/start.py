"""`up` and `resume`: write the plan into a run directory, and hand it to a keeper."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast, get_args

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.config.load import Override, amend
from rlaunch.config.notify import hide_hooks
from rlaunch.config.schema import Profile
from rlaunch.config.stored import store_profile, stored_profile
from rlaunch.launch import memory, plan, warm_start
from rlaunch.launch.executors.slurm import submit
from rlaunch.launch.shutdown import shut_down
from rlaunch.launch.supervision.keeper_start import start_keeper
from rlaunch.machine.ports import Ports
from rlaunch.machine.python import installed_packages
from rlaunch.runs import home
from rlaunch.runs.files import try_lock
from rlaunch.runs.identity import Identity
from rlaunch.runs.records import Launch, Manifest, Member, Mode, Node, Process, Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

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


def choose_mode(asked: str | None, notices: list[str]) -> Mode:
    mode = (asked or "tmux").lower()
    if mode not in get_args(Mode):
        raise UserError(f"--mode: this rlaunch has no mode '{asked}'. {suggest(mode, get_args(Mode))}")
    if mode == "tmux" and not shutil.which("tmux"):
        notices.append("tmux is not installed, so the run uses nohup mode.")
        return "nohup"
    return cast(Mode, mode)


def _git_commit(folder: str) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        answer = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip() or None


def _launch_record(run: RunDir, profile: Profile, command: list[str], cwd: str, since: Progress) -> Launch:
    assert profile.python
    return Launch(
        command=[re.sub(r"(?is)(environ[.=][^=]*=?).*", rf"\1{HIDDEN}", word) for word in hide_hooks(command, HIDDEN)],
        time=time.time(),
        host=socket.gethostname(),
        dir=str(run.path),
        python=profile.python,
        packages=installed_packages(profile.python, plan.caller_environ()),
        git_commit=_git_commit(cwd),
        launcher=Identity.own(),
        first_step=since.step,
        first_seconds=since.seconds,
    )


def plan_run(run: RunDir, manifest: Manifest, profile: Profile, caller: dict[str, str], notices: list[str]) -> Planned:
    planner = plan.Planner(profile, run, manifest, caller, notices)
    processes = planner.plan()
    host = {"0.0.0.0": socket.gethostname()}.get(profile.tensorboard_host, profile.tensorboard_host)
    manifest = replace(
        manifest,
        steps=profile.steps,
        members=[
            Member(p.name, p.main, p.optional, planner.nodes.get(p.name, 0), p.name in planner.pinned)
            for p in processes
        ],
        tensorboard=f"http://{host}:{manifest.ports['tb']}" if "tb" in manifest.ports else None,
    )
    return Planned(run, manifest, profile, processes, notices)


def _fitted(manifest: Manifest, profile: Profile, notices: list[str], insist: bool = True) -> Manifest:
    """With what the run asks of Slurm. On this machine, it is refused if its replay buffer cannot fit."""
    if manifest.mode != "slurm":
        if insist and (shortage := memory.replay_shortage(profile)):
            raise UserError(f"{shortage[0]}. Add --set replay.capacity={shortage[1]}.")
        return replace(manifest, nodes=[], cores=None)
    submit.check_settings(profile)
    nodes = submit.expected_nodes(profile, notices)
    cores = len(nodes) * submit.cpus_per_node(profile, plan.busy_count(profile), len(nodes))
    return replace(manifest, nodes=nodes, cores=cores)


def store(planned: Planned) -> None:
    store_profile(planned.run, planned.profile)
    for process in planned.processes:
        planned.run.spec(process.name).write(process)
    planned.run.manifest_file.write(planned.manifest)


def _hand_over(planned: Planned, ports: Ports) -> None:
    run, caller = planned.run, plan.caller_environ()
    run.prepare_launch()
    run.caller_environ.write(caller)
    run.token.write(secrets.token_hex(32))
    store(planned)
    run.outcome.remove()
    if planned.manifest.mode == "slurm":
        try:
            submit.submit(run, planned.manifest, planned.profile, caller)
        except RunError as error:
            run.forget_secrets()
            run.end("failed", str(error))
            raise
        return
    keeper = start_keeper(run, caller, [token.fileno() for token in ports.tokens])
    while keeper and run.keeper.read() is None:
        if keeper.poll() is not None:
            run.forget_secrets()
            run.end("failed", f"its keeper could not start. See {run.keeper_log}")
            return
        time.sleep(0.01)


@contextmanager
def exclusively(run: RunDir) -> Iterator[None]:
    if not (lock := try_lock(run.launch_lock)):
        raise RunError(f"Another rlaunch command is changing {run.path.name} right now. Try again in a moment.")
    with lock:
        yield


def _first_manifest(run: RunDir, request: Request, profile: Profile, mode: Mode, ports: Ports) -> Manifest:
    assert profile.seed is not None
    script_timeout = profile.metrics.stall_timeout if profile.metrics else None
    return Manifest(
        id=secrets.token_hex(8),
        name=run.path.name,
        profile=request.profile_name,
        mode=mode,
        cwd=os.getcwd(),
        seed=profile.seed,
        built_in=profile.built_in,
        ports=ports.choose(plan.port_names(profile)),
        launches=[_launch_record(run, profile, request.command, os.getcwd(), Progress())],
        return_tag=profile.metrics.tag if profile.metrics else None,
        stall_timeout=profile.supervision.stall_timeout if profile.built_in else script_timeout,
    )


def up(request: Request, dry_run: bool = False) -> Planned:
    caller, notices = plan.caller_environ(), list[str]()
    profile = plan.resolve(request.profile, caller)
    if request.name is not None:
        home.check_name(request.name)
    naming = (request.name or home.tidy_name(request.profile_name), request.log_dir, request.name is None)
    if request.source:
        warm_start.check_source(request.source, profile)
    mode = choose_mode(request.mode, notices)
    run = home.next_run(*naming) if dry_run else home.claim_run(*naming)
    try:
        with Ports(profile.ports, insist=not dry_run and mode != "slurm") as ports:
            manifest = _fitted(_first_manifest(run, request, profile, mode, ports), profile, notices, not dry_run)
            planned = plan_run(run, manifest, profile, caller, notices)
            if not dry_run:
                if request.source:
                    warm_start.copy_checkpoint(request.source, run, notices)
                _hand_over(planned, ports)
    except BaseException:
        if not dry_run and not run.keeper_lock.exists():
            home.delete_run(run)
        raise
    return planned


def resume(run: RunDir, changes: list[Override], mode: str | None = None) -> Planned:
    with exclusively(run):
        manifest, caller, notices = run.manifest(), plan.caller_environ(), list[str]()
        if is_live(run):
            raise UserError(f"{manifest.name} is still going. See it with `rlaunch attach {manifest.name}`.")
        before = stored_profile(run, with_environ=True)
        profile = plan.resolve(amend(before, changes), caller)
        if profile.steps != before.steps and profile.target_return == before.target_return and warm_start.is_done(run):
            profile = replace(profile, target_return=None)  # or it would finish again at once
        shut_down(run, manifest.id)  # whatever a crash left
        since = warm_start.resume_point(run, before, profile, notices)
        cwd = manifest.cwd if os.path.isdir(manifest.cwd) or not manifest.built_in else os.getcwd()
        chosen_mode = choose_mode(mode or manifest.mode, notices)
        with Ports(profile.ports, manifest.ports, insist=chosen_mode != "slurm") as ports:
            manifest = replace(
                manifest,
                id=secrets.token_hex(8),  # a copied directory must not claim its original's processes
                cwd=cwd,
                mode=chosen_mode,
                ports=ports.choose(plan.port_names(profile)),
                launches=[
                    *manifest.launches,
                    _launch_record(run, profile, ["rlaunch", *sys.argv[1:]], cwd, since),
                ],
            )
            planned = plan_run(run, _fitted(manifest, profile, notices), profile, caller, notices)
            run.progress.write(since)
            _hand_over(planned, ports)
    return planned


def settle_on(run: RunDir, nodes: list[Node], cores: int) -> None:
    """On a job's first node, each time that it starts: plan for the nodes that Slurm gave."""
    manifest, profile = run.manifest(), stored_profile(run, with_environ=True)
    if shortage := memory.replay_shortage(profile):
        raise RunError(f"{shortage[0]}. Raise slurm.memory, or add --set replay.capacity={shortage[1]}")
    launches = manifest.launches
    if run.keeper.read():  # it was requeued
        since = warm_start.saved_progress(run, profile, [])
        launches = [*launches, _launch_record(run, profile, ["scontrol", "requeue"], manifest.cwd, since)]
        run.progress.write(since)
    run.forget_processes()
    with Ports(profile.ports, manifest.ports) as ports:
        chosen = ports.choose(plan.port_names(profile))
        manifest = replace(manifest, nodes=nodes, cores=cores, ports=chosen, launches=launches)
        store(plan_run(run, manifest, profile, run.caller_environ.require(), []))
