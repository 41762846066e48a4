"""What Slurm says of a run's job. On a cluster this, and no pid or clock, tells whether the run is live."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from rlaunch.common.children import tied
from rlaunch.common.errors import RunError, TryLater
from rlaunch.runs import home, private
from rlaunch.runs.records import Cause, Job
from rlaunch.runs.rundir import RunDir

COMMAND_SECONDS = 60.0
# Commands poll a run several times a second, and a cluster's controller is shared by everyone.
ASK_EVERY_SECONDS = 3.0
# A command that only shows runs waits no longer than this for squeue.
STATUS_SECONDS = 5.0
_ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
    "GONE",
}  # fmt: skip
# Users set these for their own use of the commands. They filter even a job that is named by its id.
_PREFERENCES = ("SQUEUE_", "SCANCEL_", "SCONTROL_")
_NO_ANSWER = re.compile(
    r"timed out|Unable to contact|Connection re(fused|set)|Communication connection failure|Zero Bytes"
    r"|temporarily|standby mode|Transport endpoint|Failed to connect|Munge|job queue (is )?full",
    re.IGNORECASE,
)

T = TypeVar("T")


class NoAnswerError(TryLater):
    """Slurm is busy or away, and may still have done what it was asked."""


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

    @property
    def is_held(self) -> bool:
        """It waits for something other than nodes, so it will not start in a moment."""
        return self.name == "PENDING" and self.reason.startswith(("Dependency", "JobHeld", "BeginTime"))


def _is_submit_limit(said: str) -> bool:
    """One sentence stands for all of a site's limits. The line before it names the limit, where Slurm gives one."""
    named = re.findall(r"(?m)error: (\w+)$", said)
    return any("SubmitJob" in name for name in named) if named else "job submit limit" in said


def slurm(*argv: str, env: Mapping[str, str], input: str = "", seconds: float | None = None) -> str:
    """The output of one of Slurm's commands. A refusal is passed on in Slurm's own words."""
    pipe, seconds = subprocess.PIPE, seconds or COMMAND_SECONDS
    try:
        with tied(argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace") as command:
            printed, said = command.communicate(input, seconds)
    except FileNotFoundError:
        raise RunError(f"{argv[0]} is not on PATH. Work on a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"Slurm does not answer: {argv[0]} said nothing for {seconds:g} s.") from None
    if command.returncode == 0:
        return str(printed.strip())
    if _NO_ANSWER.search(said):
        raise NoAnswerError(f"Slurm does not answer: {' '.join(said.split())}")
    if _is_submit_limit(said):
        raise TryLater(f"Slurm takes no more of your jobs for now: {' '.join(said.split())}")
    raise RunError(f"Slurm refused:\n{said.strip()}")


def patiently(action: Callable[[], T], seconds: float) -> T:
    """Ask again while Slurm does not answer, for about this long."""
    deadline, pause = time.monotonic() + seconds, 0.5
    while True:
        try:
            return action()
        except NoAnswerError:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 10)


class SlurmJob:
    """A job, with the variables that lead Slurm's commands to the cluster that took it."""

    def __init__(self, record: Job, environ: Mapping[str, str] = os.environ) -> None:
        self.record = record
        self.environ = {name: value for name, value in environ.items() if not name.startswith(_PREFERENCES)}
        if record.cluster is not None:
            self.environ.pop("SLURM_CLUSTERS", None)
            # Naming a cluster needs the accounting database, which a job's own nodes can do without.
            if record.cluster not in ("", os.environ.get("SLURM_CLUSTER_NAME")):
                self.environ["SLURM_CLUSTERS"] = record.cluster

    @classmethod
    def of(cls, run: RunDir, record: Job) -> "SlurmJob":
        """A shell that has not loaded Slurm's module, such as cron's, borrows from the one that submitted the job."""
        caller: dict[str, str] = {}
        with suppress(OSError):
            caller = (run.caller_environ.read() if private.is_from_this_home(run.path) else None) or {}
        path = os.pathsep.join(filter(None, (os.environ.get("PATH"), caller.get("PATH"))))
        site = {name: value for name, value in caller.items() if name.startswith("SLURM_CONF")}
        return cls(record, {**site, **os.environ, "PATH": path})

    def command(self, *argv: str, seconds: float | None = None) -> str:
        return slurm(*argv, env=self.environ, seconds=seconds)

    def _rows(self, key: str, field: str, *options: str, seconds: float | None = None) -> list[tuple[str, str]]:
        if not self.record.id.isdecimal():  # the record may come from anywhere, and no id means every job to squeue
            return []
        options = ("--noheader", *options, f"--jobs={self.record.id}", f"--format={key}|{field}")
        try:
            lines = self.command("squeue", *options, seconds=seconds).splitlines()
        except RunError as error:
            if "Invalid job id" in str(error):
                return []
            raise
        return [(first, rest) for first, bar, rest in (line.partition("|") for line in lines) if bar]

    def field(self, wanted: str, seconds: float | None = None) -> str | None:
        """What squeue's format `wanted` gives for the job, or None if Slurm has forgotten it.

        One task of a job array has the whole array's id, and squeue then lists every task. %A tells them apart.
        """
        rows = self._rows("%A", wanted, "--states=all", seconds=seconds)
        return next((value for job_id, value in rows if job_id == self.record.id), None)

    def own_steps(self) -> list[str]:
        return [step for step, name in self._rows("%i", "%j", "--steps") if name == self.record.label]

    def state(self, seconds: float | None = None) -> JobState:
        """Raises `RunError` where Slurm does not say."""
        if (row := self.field("%T|%r|%j", seconds)) is None:
            return JobState("GONE")
        state, reason, label = [*row.split("|", 2), "", ""][:3]
        if self.record.borrowed:
            return JobState(state if state != "RUNNING" or self.own_steps() else "GONE")
        return JobState(state, "" if reason == "None" else reason) if label == self.record.label else JobState("GONE")

    def allocated(self, wanted: str, seconds: float | None = None) -> str:
        if not (value := self.field(wanted, seconds)):
            ended = "If its allocation has ended, unset SLURM_JOB_ID"
            raise RunError(f"Slurm lists no nodes for job {self.record.id}. {ended}")
        return value

    def node_names(self, seconds: float | None = None) -> list[str]:
        """Those that the job still has."""
        return self.command("scontrol", "show", "hostnames", self.allocated("%N", seconds)).split()

    def addresses(self) -> dict[str, str]:
        """Of its nodes, whose names need not resolve."""
        names = self.node_names()
        described = self.command("scontrol", "-o", "show", "node", ",".join(names))
        found = dict(re.findall(r"(?m)^NodeName=(\S+) .*?\bNodeAddr=(\S+)", described))
        return {name: found.get(name, name) for name in names}


class _Question(threading.Thread):
    """It goes on when its asker has given up, so that a slow controller's answer serves the next time."""

    def __init__(self, job: SlurmJob) -> None:
        super().__init__(daemon=True)
        self._job, self.time = job, time.monotonic()
        self.answer = JobState("UNKNOWN", "Slurm does not answer")
        self.start()

    def run(self) -> None:
        try:
            self.answer = self._job.state()
        except (RunError, OSError) as error:
            self.answer = JobState("UNKNOWN", " ".join(str(error).split()).rstrip("."))
        self.time = time.monotonic()


_questions: dict[Job, _Question] = {}


def state_of(run: RunDir, job: Job) -> JobState:
    """As Slurm said it a moment ago. However many jobs are asked about, a silent Slurm is waited for only once."""
    if job.over or (run.outcome.exists() and not run.unended_mark.exists()):
        return JobState("GONE")
    question = _questions.get(job)
    if question is None or (not question.is_alive() and time.monotonic() - question.time > ASK_EVERY_SECONDS):
        question = _questions[job] = _Question(SlurmJob.of(run, job))
    first = min((one.time for one in list(_questions.values()) if one.is_alive()), default=0)
    question.join(max(first + STATUS_SECONDS - time.monotonic(), 0))
    return question.answer


def predecessor(run: RunDir) -> RunDir | None:
    """The run that this one was started `--after`. A resumed run waits for none."""
    manifest = run.manifest()
    return home.listed_run(manifest.after) if manifest.after and len(manifest.launches) == 1 else None


def has_succeeded(run: RunDir) -> bool:
    outcome = run.outcome.read()
    return outcome is not None and (outcome.state == "finished" or outcome.cause == Cause.TIME_LIMIT)


def _has_ended_badly(run: RunDir) -> bool:
    job = run.job.read()
    return not has_succeeded(run) and (run.outcome.exists() or (job is not None and state_of(run, job).has_ended))


def verdict(run: RunDir, job: Job, state: JobState) -> tuple[str, str | None] | None:
    """The state of a run that has no outcome, and the reason for it. None leaves it to the keeper's record."""
    keeper, subject = run.keeper.read(), f"its Slurm job {job.id}"
    if state.name == "UNKNOWN":
        return "running" if keeper and keeper.working else "starting", f"{subject} cannot be checked. {state.reason}"
    if state.is_running:
        return None
    if not state.has_ended:
        return "starting", f"{subject} is {state.name.lower()}" + (f" ({state.reason})" if state.reason else "")
    if keeper is None and (before := predecessor(run)) and _has_ended_badly(before):
        return "failed", f"it did not start, since {before.name} did not finish"
    how = "has gone" if state.name == "GONE" else f"ended as {state.name}"
    if state.name == "CANCELLED" or (keeper and keeper.interrupted):
        return "stopped", f"{subject} {how}"
    shared = "The run's folder, rlaunch and its Python must be on a file system that the nodes share"
    return "failed", f"{subject} {how}. " + (f"See {run.keeper_log}" if keeper else shared)
