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
from functools import cache

from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.common.own_module import own_module_argv
from rlaunch.config.schema import Profile
from rlaunch.launch.executors.slurm import allocation
from rlaunch.machine.gpus import MASK
from rlaunch.runs import home, jobs
from rlaunch.runs.records import Job, Manifest, Node
from rlaunch.runs.rundir import RunDir

# These say how to reach the cluster. The other SLURM variables describe one job or step.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# sbatch's own options on the command line win over SBATCH_ variables. These have no opposite there.
_UNFIT_FOR_A_RUN = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_GET_USER_ENV")
_GPU_COUNTS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK")


def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in environ.items() if k in _SITE_VARIABLES or not k.startswith(("SLURM", "SRUN_", MASK))}


def borrowed_job() -> str | None:
    """The allocation that this command runs in."""
    return os.environ.get("SLURM_JOB_ID") or None


def _own_allocation(job_id: str, label: str = "") -> Job:
    login = f"{getpass.getuser()}@{socket.gethostname()}"
    return Job(job_id, label, login, borrowed=True, cluster=os.environ.get("SLURM_CLUSTER_NAME", ""))


def check_settings(profile: Profile) -> None:
    if profile.gpus is not None or profile.cpus is not None:
        raise UserError("In slurm mode Slurm assigns GPUs and cores. Use --gpus-per-node and slurm.cpus_per_node.")
    if profile.pdb:
        raise UserError("--pdb needs a terminal on the process's node. Debug inside `srun --pty bash`, in tmux mode.")


def expected_nodes(profile: Profile, notices: list[str]) -> list[Node]:
    """Stand-ins, until Slurm has chosen."""
    if (job_id := borrowed_job()) is None:
        return [Node(f"node-{index}", f"node-{index}") for index in range(profile.slurm.nodes or 1)]
    nodes = allocation.nodes_of(_own_allocation(job_id))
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


def _sbatch_options(manifest: Manifest, profile: Profile) -> list[list[str]]:
    """Each as its words."""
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
    own = map(shlex.split, wanted.options)
    return [*directives, ["--requeue"], ["--no-kill"], *own, [f"--job-name={label(manifest)}"]]


def batch_script(run: RunDir, manifest: Manifest, profile: Profile) -> str:
    directives = _sbatch_options(manifest, profile)
    lines = ["#!/bin/sh", *(f"#SBATCH {' '.join(map(_directive, words))}" for words in directives)]
    command = shlex.join(_head_argv(run, manifest))
    return "\n".join([*lines, f"exec {command} >>{shlex.quote(str(run.keeper_log))} 2>&1", ""])


def sbatch(manifest: Manifest, profile: Profile, caller: Mapping[str, str], *arguments: str, script: str = "") -> str:
    """The caller's SBATCH_ variables would override the script's directives, so these go on the command line too.

    A variable for something that the run does not ask for, such as a site's SBATCH_ACCOUNT, still holds.
    """
    dropped = _UNFIT_FOR_A_RUN + (_GPU_COUNTS if profile.slurm.gpus_per_node else ())
    environ = {name: value for name, value in outside_job(caller).items() if name not in dropped}
    options = [word for words in _sbatch_options(manifest, profile) for word in words]
    return jobs.slurm("sbatch", *options, "--export=ALL", *arguments, env=environ, input=script)


@cache
def _slurm_version() -> tuple[int, int] | None:
    found = re.search(r"(\d+)\.(\d+)", jobs.slurm("srun", "--version", env=os.environ))
    return (int(found[1]), int(found[2])) if found else None


def _sharing_options() -> list[str]:
    """What keeps a step from waiting for the job's other steps."""
    version = _slurm_version()
    if version is None or version >= (22, 5):
        return ["--overlap"]
    # Before 22.05, --overlap shares only CPUs, and before 20.11 they are shared without it. --mem=0 shares the
    # memory. GPUs cannot be shared, so a step that finds them taken fails rather than wait for ever.
    return [*["--overlap"] * (version >= (20, 11)), "--mem=0", "--immediate=20"]


def step_argv(job: Job, node: str, argv: list[str]) -> list[str]:
    """One task with all that the job has on the node."""
    place = [f"--jobid={job.id}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--cpu-bind=none"]
    place += _sharing_options()
    return ["srun", *place, "--export=ALL", "--mpi=none", "--input=none", f"--job-name={job.label}", *argv]


def step_environ(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    return jobs.addressed_to(job, outside_job(environ))


def _start_in_allocation(run: RunDir, manifest: Manifest, job: Job, environ: Mapping[str, str]) -> None:
    with run.keeper_log.open("ab") as log:
        step = subprocess.Popen(
            step_argv(job, manifest.nodes[0].name, _head_argv(run, manifest)),
            env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    while not jobs.own_steps(job) and not run.outcome.exists():
        if step.poll() is not None:
            said = run.keeper_log.read_text(errors="replace")[-2000:].strip()
            hint = "\nBefore Slurm 22.05, steps cannot share GPUs. End the step that holds them." * ("busy" in said)
            raise RunError(f"Slurm refused:\n{said}{hint}")
        time.sleep(0.2)


def submit(run: RunDir, manifest: Manifest, profile: Profile, caller: Mapping[str, str]) -> None:
    job = _own_allocation(borrowed_job() or "", label(manifest))
    if job.id:
        run.job.write(job)
        _start_in_allocation(run, manifest, job, step_environ(job, caller))
        return
    run.batch_script.write_bytes(os.fsencode(batch_script(run, manifest, profile)))
    answer = sbatch(manifest, profile, caller, "--parsable", str(run.batch_script))
    # A site's wrapper around sbatch may print other lines.
    if not (found := re.search(r"(?m)^(\d+)(?:;(\S+))?$", answer)):
        raise RunError(f"sbatch gave no job id. It said: {answer[-2000:]}\nLook for {job.label} in `squeue --me`.")
    run.job.write(replace(job, id=found[1], borrowed=False, cluster=found[2] or ""))


def _await_end(run: RunDir, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not jobs.recent_state(run.job.require()).has_ended:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _is_its_own(run: RunDir, job: Job) -> bool:
    """A run from elsewhere may name any job, so its record alone never has one signalled or cancelled."""
    if home.is_recorded(run):
        return True
    script = None if job.borrowed else jobs.field(job, "%o")
    return script is not None and os.path.realpath(script) == os.path.realpath(run.batch_script)


def _confirmed_state(job: Job) -> jobs.JobState:
    """Ids are reused, so a job is touched only when Slurm has just shown it under the run's label."""
    state = jobs.ask(job)
    if state.name == "UNKNOWN":
        raise RunError(f"Slurm does not answer, so job {job.id} may still be there. Try again when `squeue` works.")
    return state


def end_job(run: RunDir, grace: float) -> None:
    """The run's outcome is written already, and its keeper stops everything on seeing that."""
    job = run.job.read()
    if job is None or job.over:
        return
    state = _confirmed_state(job)
    is_its_own = not state.has_ended and _is_its_own(run, job)
    if is_its_own and state.is_running and not job.borrowed:
        with suppress(RunError):  # a network file system may show the outcome late
            jobs.command_for(job, "scancel", "--batch", "--signal=USR2", job.id)
    # A step's name is all that Slurm knows of it. If it is this run's, it reads the outcome and ends by itself.
    if state.is_running and (is_its_own or job.borrowed):
        _await_end(run, grace)
    if is_its_own and not _confirmed_state(job).has_ended:
        for target in jobs.own_steps(job) if job.borrowed else [job.id]:
            jobs.command_for(job, "scancel", target)
    run.job.write(replace(job, over=True))
