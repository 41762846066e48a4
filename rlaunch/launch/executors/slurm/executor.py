"""The `slurm` mode on the login node: the batch script, starting a run's job, and ending it."""

import getpass
import math
import os
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.common.signals import defer_stop_signals
from rlaunch.config.schema import Profile
from rlaunch.launch import plan
from rlaunch.launch.executors import Executor
from rlaunch.machine.gpus import MASK
from rlaunch.machine.python import own_module_argv
from rlaunch.runs import jobs, private
from rlaunch.runs.jobs import SlurmJob
from rlaunch.runs.liveness import Identity, wait_while
from rlaunch.runs.records import END_STATES, Job, Manifest, Node
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

# For how long a command that the user waits for asks a busy controller again.
RETRY_SECONDS = 20.0
# NFS may take this long to show a node's writes.
SILENT_SECONDS = 60.0
# These say how to reach the cluster. The other SLURM variables describe one job or step.
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# sbatch's own options on the command line win over SBATCH_ variables. These have no opposite there.
_UNFIT_FOR_A_RUN = ("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_INPUT", "SBATCH_GET_USER_ENV")
# Slurm sets these to the GPUs that it has given.
_GPU_MASKS = (MASK, "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_GPU_COUNTS = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK")


def outside_job(environ: Mapping[str, str]) -> dict[str, str]:
    of_a_job = ("SLURM", "SRUN_", *_GPU_MASKS)
    return {name: value for name, value in environ.items() if name in _SITE_VARIABLES or not name.startswith(of_a_job)}


def borrowed_job() -> str | None:
    """The allocation that this command runs in."""
    return os.environ.get("SLURM_JOB_ID") or None


def _own_allocation(job_id: str, label: str = "") -> Job:
    login = f"{getpass.getuser()}@{socket.gethostname()}"
    return Job(job_id, label, login, borrowed=True, cluster=os.environ.get("SLURM_CLUSTER_NAME", ""))


def _expected_nodes(profile: Profile, notices: list[str]) -> list[Node]:
    """Stand-ins, until Slurm has chosen."""
    if (job_id := borrowed_job()) is None:
        return [Node(f"node-{index}", f"node-{index}") for index in range(profile.slurm.nodes or 1)]
    nodes = [Node(*pair) for pair in jobs.patiently(SlurmJob(_own_allocation(job_id)).addresses, RETRY_SECONDS).items()]
    if (profile.slurm.nodes or 0) > len(nodes):
        raise UserError(f"--nodes: this allocation (job {job_id}) has {len(nodes)}. Ask for fewer, or leave it first.")
    notices.append(f"Using the allocation of job {job_id}, with its own limits. The run is not requeued when it ends.")
    return nodes[: profile.slurm.nodes]


def warning_seconds(limit: str | None) -> int:
    """How long before the job's time limit the run begins to save. Slurm gives a save no more time than this."""
    days, _, clock = (limit or "").rpartition("-")
    parts = clock.split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    try:
        seconds = int(days or 0) * 86400 + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    except ValueError:  # the cluster's default, or UNLIMITED
        seconds = 0
    return min(max(seconds // 20, 90), 600)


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
        "signal": f"B:USR1@{wanted.warning_seconds or warning_seconds(wanted.time)}",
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
    return SlurmJob(job, outside_job(environ)).environ


def _start_in_allocation(run: RunDir, manifest: Manifest, job: Job, environ: Mapping[str, str]) -> None:
    with run.keeper_log.open("ab") as log:
        step = subprocess.Popen(
            step_argv(job, manifest.nodes[0].name, _head_argv(run, manifest)),
            env=environ, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
    while not run.keeper.exists() and not run.outcome.exists():
        with suppress(TryLater):  # srun goes on asking by itself
            if SlurmJob(job, environ).own_steps():
                return
        if step.poll() is not None and not run.outcome.exists():
            said = run.keeper_log.read_text(errors="replace")[-2000:].strip()
            hint = "\nBefore Slurm 22.05, steps cannot share GPUs. End the step that holds them." * ("busy" in said)
            raise RunError(f"Slurm refused:\n{said}{hint}")
        time.sleep(0.2)


def _dependency(run: RunDir) -> list[str]:
    """sbatch's options for a run that follows another. The job's head checks again that the other has finished."""
    if (before := jobs.predecessor(run)) is None or jobs.has_succeeded(before) or not is_live(before):
        return []
    if (job := before.job.read()) is None or job.borrowed or borrowed_job():
        raise TryLater(f"{before.name} has not finished.")
    return [f"--dependency=afterok:{job.id}", "--kill-on-invalid-dep=yes"]


def _already_submitted(job: Job, caller: Mapping[str, str]) -> Job | None:
    """An sbatch that gave no answer, or whose caller was killed, may still have made the job."""
    environ = outside_job(caller)
    cluster = environ.get("SBATCH_CLUSTERS") or environ.get("SLURM_CLUSTERS") or ""
    job = replace(job, cluster=cluster)
    listed = SlurmJob(job, environ).command("squeue", "--noheader", f"--name={job.label}", "--format=%A|%T|%r|%j")
    for line in listed.splitlines():
        if line.startswith("CLUSTER: ") and cluster:
            job = replace(job, cluster=line.split()[1])
        elif line.endswith(f"|{job.label}"):
            return replace(job, id=line.partition("|")[0])
    return None


def _submit(run: RunDir, manifest: Manifest, profile: Profile, caller: Mapping[str, str]) -> Job:
    job = replace(_own_allocation("", label(manifest)), borrowed=False)
    script = os.fsencode(batch_script(run, manifest, profile))
    was_tried = run.batch_script.exists() and os.fsencode(manifest.id) in run.batch_script.read_bytes()
    if was_tried and (found := _already_submitted(job, caller)):
        return found
    options = _dependency(run)
    run.batch_script.write_bytes(script)
    answer = sbatch(manifest, profile, caller, *options, "--parsable", str(run.batch_script))
    # A site's wrapper around sbatch may print other lines.
    if not (made := re.search(r"(?m)^(\d+)(?:;(\S+))?$", answer)):
        raise RunError(f"sbatch gave no job id. It said: {answer[-2000:]}\nLook for {job.label} in `squeue --me`.")
    return replace(job, id=made[1], cluster=made[2] or "")


def _wait_in_job(run: RunDir, condition: Callable[[], bool] = lambda: True) -> bool:
    """For as long as the job runs and its keeper works, as it does during a save. False if the keeper fell silent."""

    def goes_on() -> bool:
        return condition() and not jobs.state_of(run, run.job.require()).has_ended

    return wait_while(goes_on, run.keeper.path, SILENT_SECONDS)


def _is_its_own(run: RunDir, job: SlurmJob) -> bool:
    """A run from elsewhere may name any job, so its record alone never has one signalled or cancelled."""
    if private.is_from_this_home(run.path):
        return True
    script = None if job.record.borrowed else job.field("%o")
    return script is not None and os.path.realpath(script) == os.path.realpath(run.batch_script)


def _end_job(run: RunDir, job: SlurmJob) -> None:
    """Ids are reused, so a job is touched only when Slurm has just shown it under the run's label."""
    state, borrowed = job.state(), job.record.borrowed
    is_its_own = not state.has_ended and _is_its_own(run, job)
    if is_its_own and state.is_running and not borrowed:
        with suppress(RunError):  # a network file system may show the outcome late
            job.command("scancel", "--batch", "--signal=USR2", job.record.id)
    # A step's name is all that Slurm knows of it. If it is this run's, it reads the outcome and ends by itself.
    if state.is_running and (is_its_own or borrowed) and _wait_in_job(run):
        return
    if is_its_own and not job.state().has_ended:
        for target in job.own_steps() if borrowed else [job.record.id]:
            job.command("scancel", target)


def end_job(run: RunDir) -> None:
    """The run's outcome is written already, and its keeper stops everything on seeing that."""
    if (job := run.job.read()) is None or job.over:
        return
    try:
        jobs.patiently(lambda: _end_job(run, SlurmJob.of(run, job)), RETRY_SECONDS)
    except RunError as error:
        if not run.job.require().over:
            raise TryLater(f"Job {job.id} may still be there. Try again when `squeue` works. {error}") from None
    run.job.write(replace(job, over=True))


class SlurmExecutor(Executor):
    on_cluster = True

    def fit(self, manifest: Manifest, profile: Profile, notices: list[str], insist: bool) -> Manifest:
        if profile.gpus is not None or profile.cpus is not None:
            raise UserError("In slurm mode Slurm assigns GPUs and cores. Use --gpus-per-node and slurm.cpus_per_node.")
        if profile.pdb:
            raise UserError("--pdb needs a terminal on the node. Debug inside `srun --pty bash`, in tmux mode.")
        nodes = _expected_nodes(profile, notices)
        busy = math.ceil(plan.busy_count(profile) / len(nodes)) * (profile.threads or 1)
        return replace(manifest, nodes=nodes, cores=len(nodes) * (profile.slurm.cpus_per_node or busy))

    def start(
        self, run: RunDir, manifest: Manifest, profile: Profile, environ: Mapping[str, str], ports: Sequence[int]
    ) -> None:
        """After `TryLater` it may be called again, and the run still gets one job."""
        defer_stop_signals()  # or Ctrl-C during sbatch would leave a job that no run knows of
        if job_id := borrowed_job():
            _dependency(run)
            run.job.write(job := _own_allocation(job_id, label(manifest)))
            _start_in_allocation(run, manifest, job, step_environ(job, environ))
        else:
            run.job.write(jobs.patiently(lambda: _submit(run, manifest, profile, environ), RETRY_SECONDS))

    def stop(self, run: RunDir) -> list[Identity]:
        end_job(run)
        run.forget_secrets()
        return []

    def remove_processes(self, run: RunDir, names: list[str]) -> None:
        """Their supervisors see for themselves that the plan has lost them."""
        records = [run.record(name) for name in names]
        _wait_in_job(run, lambda: any((one := record.read()) and one.state not in END_STATES for record in records))

    def beside(self, run: RunDir, node: str | None, argv: list[str]) -> list[str]:
        return step_argv(run.job.require(), node, argv) if node else argv

    def batch_script(self, run: RunDir, manifest: Manifest, profile: Profile) -> str | None:
        return None if borrowed_job() else batch_script(run, manifest, profile)
