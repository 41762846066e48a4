"""What Slurm says of a run's job. On a cluster this, and no pid or clock, tells whether the run is live."""

import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from typing import NamedTuple

from rlaunch.common.errors import RunError
from rlaunch.runs.records import Job

# Commands poll a run several times a second, and a cluster's controller is shared by everyone.
ASK_EVERY_SECONDS = 3.0
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
    "GONE",
}  # fmt: skip
# Users set these for their own use of the commands. They filter even a job that is named by its id.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SCONTROL_")
_answers: dict[Job, tuple[float, "JobState"]] = {}


class JobState(NamedTuple):
    name: str
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.name in _ENDED

    @property
    def is_running(self) -> bool:
        """A controller that does not answer has stopped no job."""
        return self.name in ("RUNNING", "UNKNOWN")


def slurm(*argv: str, env: Mapping[str, str], input: str = "") -> str:
    """The output of one of Slurm's commands. A refusal is passed on in Slurm's own words."""
    try:
        done = subprocess.run(argv, env=env, input=input, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise RunError(f"{argv[0]} is not on PATH. Work on a login node of the cluster.") from None
    if done.returncode:
        raise RunError(f"Slurm refused:\n{done.stderr.strip()}")
    return done.stdout.strip()


def addressed_to(job: Job, environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` as Slurm's commands need it to find the job, on the cluster that took it."""
    kept = {name: value for name, value in environ.items() if not name.startswith(_PREFERENCES)}
    if job.cluster is not None:
        kept.pop("SLURM_CLUSTERS", None)
        # Naming a cluster needs the accounting database, which a job's own nodes can do without.
        if job.cluster not in ("", os.environ.get("SLURM_CLUSTER_NAME")):
            kept["SLURM_CLUSTERS"] = job.cluster
    return kept


def command_for(job: Job, *argv: str) -> str:
    return slurm(*argv, env=addressed_to(job, os.environ))


def _rows(job: Job, key: str, field: str, *options: str) -> list[tuple[str, str]]:
    if not job.id.isdecimal():  # the record may come from anywhere, and squeue takes no id to mean every job
        return []
    listed = command_for(job, "squeue", "--noheader", *options, f"--jobs={job.id}", f"--format={key}|{field}")
    return [(first, rest) for first, bar, rest in (line.partition("|") for line in listed.splitlines()) if bar]


def field(job: Job, wanted: str) -> str | None:
    """What squeue's format `wanted` gives for the job, or None if Slurm has forgotten it.

    One task of a job array has the whole array's id, and squeue then lists every task. %A tells them apart.
    """
    return next((value for job_id, value in _rows(job, "%A", wanted, "--states=all") if job_id == job.id), None)


def own_steps(job: Job) -> list[str]:
    return [step for step, name in _rows(job, "%i", "%j", "--steps") if name == job.label]


def ask(job: Job) -> JobState:
    try:
        if (row := field(job, "%T|%r|%j")) is None:
            return JobState("GONE")
        state, reason, label = row.split("|", 2)
        if job.borrowed:
            return JobState(state if state != "RUNNING" or own_steps(job) else "GONE")
    except RunError as error:
        return JobState("UNKNOWN" if shutil.which("squeue") and "Invalid job id" not in str(error) else "GONE")
    return JobState(state, "" if reason == "None" else reason) if label == job.label else JobState("GONE")


def recent_state(job: Job) -> JobState:
    if job.over:
        return JobState("GONE")
    asked_at, state = _answers.get(job, (0.0, None))
    if state is None or time.monotonic() - asked_at > ASK_EVERY_SECONDS:
        state = ask(job)
        _answers[job] = time.monotonic(), state
    return state
