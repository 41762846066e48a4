"""What Slurm says of a run's job. On a cluster this, and no pid or clock, tells whether the run is live."""

import shutil
import subprocess
import time
from typing import NamedTuple

from rlaunch.common.errors import RunError
from rlaunch.runs.records import Job

# Commands poll a run several times a second, and a cluster's controller is shared by everyone.
ASK_EVERY_SECONDS = 3.0
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
    "GONE",
}  # fmt: skip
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


def slurm(*argv: str, **options: object) -> str:
    """The output of one of Slurm's commands. A refusal is passed on in Slurm's own words."""
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", **options)  # type: ignore[call-overload]
    except FileNotFoundError:
        raise RunError(f"{argv[0]} is not on PATH. Work on a login node of the cluster.") from None
    if done.returncode:
        raise RunError(f"Slurm refused:\n{done.stderr.strip()}")
    return done.stdout.strip()


def own_steps(job: Job) -> list[str]:
    lines = slurm("squeue", "-h", "-s", "-j", job.id, "-o", "%i %j").splitlines()
    return [line.split()[0] for line in lines if line.endswith(job.label)]


def ask(job: Job) -> JobState:
    try:
        state, label, reason = slurm("squeue", "-h", "-t", "all", "-j", job.id, "-o", "%T\n%j\n%r").split("\n")[:3]
        if job.borrowed:
            return JobState(state if state != "RUNNING" or own_steps(job) else "GONE")
    except ValueError:
        return JobState("GONE")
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
