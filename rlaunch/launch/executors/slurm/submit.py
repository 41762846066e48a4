"""From the login node: the batch script, starting a run's job, and ending it."""

import getpass
import math
import os
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.config.schema import Profile
from rlaunch.launch.executors.slurm import allocation
from rlaunch.launch.supervision.keeper_start import own_module_argv
from rlaunch.machine.gpus import MASK
from rlaunch.runs import jobs
from rlaunch.runs.records import Job, Manifest, Node
from rlaunch.runs.rundir import RunDir

# These say how to reach the cluster. The other SLURM variables describe one job or step.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in environ.items() if k in _SITE_VARIABLES or not k.startswith(("SLURM", "SRUN_", MASK))}


def borrowed_job() -> str | None:
    """The allocation that this command runs in."""
    return os.environ.get("SLURM_JOB_ID") or None


def check_settings(profile: Profile) -> None:
    if profile.gpus is not None or profile.cpus is not None:
        raise UserError("In slurm mode Slurm assigns GPUs and cores. Use --gpus-per-node and slurm.cpus_per_node.")
    if profile.pdb:
        raise UserError("--pdb needs a terminal on the process's node. Debug inside `srun --pty bash`, in tmux mode.")


def expected_nodes(profile: Profile, notices: list[str]) -> list[Node]:
    """Stand-ins, until Slurm has chosen."""
    if (job_id := borrowed_job()) is None:
        return [Node(f"node-{index}", f"node-{index}") for index in range(profile.slurm.nodes or 1)]
    nodes = allocation.nodes_of(job_id)
    if (profile.slurm.nodes or 0) > len(nodes):
        raise UserError(f"--nodes: this allocation (job {job_id}) has {len(nodes)}. Ask for fewer, or leave it first.")
    notices.append(f"Using the allocation of job {job_id}, with its own limits. The run is not requeued when it ends.")
    return nodes[: profile.slurm.nodes]


def cpus_per_node(profile: Profile, busy_processes: int, nodes: int) -> int:
    return profile.slurm.cpus_per_node or math.ceil(busy_processes / nodes) * (profile.threads or 1)


def label(manifest: Manifest) -> str:
    return f"{manifest.name}.{manifest.id[:8]}"


def _directive(word: str) -> str:
    """sbatch has quoting rules of its own, in which a backslash escapes even within quotes."""
    return word if re.fullmatch(r"[\w@%+=:,./-]+", word) else '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'


def _head_argv(run: RunDir, manifest: Manifest) -> list[str]:
    return own_module_argv("rlaunch.launch.executors.slurm.head", str(run.path), manifest.id)


def batch_script(run: RunDir, manifest: Manifest, profile: Profile) -> str:
    wanted, nodes = profile.slurm, len(manifest.nodes)
    assert manifest.cores
    asked = {
        "nodes": nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": manifest.cores // nodes,
        "partition": wanted.partition,
        "account": wanted.account,
        "time": wanted.time,
        "mem": wanted.memory,
        "gres": wanted.gpus_per_node and f"gpu:{wanted.gpus_per_node}",
        "signal": f"B:USR1@{wanted.warning_seconds}",
        "output": os.devnull,
    }
    directives = [[f"--{name}={value}"] for name, value in asked.items() if value]
    directives += [["--requeue"], ["--no-kill"], *map(shlex.split, wanted.options), [f"--job-name={label(manifest)}"]]
    lines = ["#!/bin/sh", *(f"#SBATCH {' '.join(map(_directive, words))}" for words in directives)]
    command = shlex.join(_head_argv(run, manifest))
    return "\n".join([*lines, f"exec {command} >>{shlex.quote(str(run.keeper_log))} 2>&1", ""])


def step_argv(job: Job, node: str, argv: list[str]) -> list[str]:
    """One task with all that the job has on the node. Steps that do not overlap would wait for each other."""
    place = [f"--jobid={job.id}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--overlap", "--cpu-bind=none"]
    return ["srun", *place, "--export=ALL", "--mpi=none", "--input=none", f"--job-name={job.label}", *argv]


def _start_in_allocation(run: RunDir, manifest: Manifest, job: Job, environ: Mapping[str, str]) -> None:
    with run.keeper_log.open("ab") as log:
        step = subprocess.Popen(
            step_argv(job, manifest.nodes[0].name, _head_argv(run, manifest)),
            env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    while not jobs.own_steps(job) and not run.outcome.path.exists():
        if step.poll() is not None:
            raise RunError(f"Slurm refused:\n{run.keeper_log.read_text(errors='replace')[-2000:].strip()}")
        time.sleep(0.2)


def submit(run: RunDir, manifest: Manifest, profile: Profile, caller: Mapping[str, str]) -> None:
    job = Job(
        borrowed_job() or "", label(manifest), f"{getpass.getuser()}@{socket.gethostname()}", bool(borrowed_job())
    )
    if job.borrowed:
        run.job.write(job)
        _start_in_allocation(run, manifest, job, outside_job(caller))
        return
    run.batch_script.write_bytes(os.fsencode(batch_script(run, manifest, profile)))
    answer = jobs.slurm("sbatch", "--parsable", "--export=ALL", str(run.batch_script), env=outside_job(caller))
    run.job.write(replace(job, id=answer.split(";")[0]))


def _await_end(run: RunDir, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not jobs.recent_state(run.job.require()).has_ended:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def end_job(run: RunDir, grace: float) -> None:
    """The run's outcome is written already, and its keeper stops everything on seeing that."""
    job = run.job.read()
    if job is None or job.over:
        return
    state = jobs.ask(job)
    if state.is_running and not job.borrowed:
        with suppress(RunError):  # a network file system may show the outcome late
            jobs.slurm("scancel", "--batch", "--signal=USR2", job.id)
    if not state.has_ended and not (state.is_running and _await_end(run, grace)):
        for target in jobs.own_steps(job) if job.borrowed else [job.id]:
            jobs.slurm("scancel", target)
    run.job.write(replace(job, over=True))
