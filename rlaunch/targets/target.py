"""What the queue's runner asks of a place that runs a sweep's runs: this machine, Slurm, or an SSH host."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir

# "unstarted" has no run yet. "interrupted" was cut short by the machine, and not by anyone's wish.
JobState = Literal["unstarted", "live", "finished", "failed", "stopped", "interrupted", "removed"]


class Job(Struct, frozen=True, kw_only=True):
    """One run of a sweep."""

    id: str  # random, and written down before the target is asked
    name: str
    sweep: str
    profile: Profile
    profile_name: str
    cwd: str
    mode: str
    environ: dict[str, str]
    log_dir: str | None = None
    labels: list[str] = []
    code: str | None = None  # the folder of the sweep's frozen code
    resumes: str | None = None  # the id of the launch that ended unfinished, which is continued once


class Report(Struct, frozen=True):
    state: JobState
    name: str | None = None  # on the target, which adds a number to one that is taken
    launch: str | None = None


class Target(Protocol):
    """Each call has a time limit, and may be made again after any failure.

    `TryLater` means no answer, or a refusal that passes: what was asked may or may not have been done. Any other
    `UserError` concerns that job alone.
    """

    name: str

    def lacks(self, job: Job) -> str | None:
        """What the job would wait for, or None if there is room now. Raises `UserError` if it can never run here."""

    def start(self, job: Job) -> Report:
        """Makes at most one run for the job's id, however often it is asked."""

    def poll(self, ids: Sequence[str]) -> dict[str, Report]: ...

    def stop(self, ids: Sequence[str], reason: str, wait: bool) -> dict[str, Report]:
        """The runs save and stop. A job that has no run yet never gets one."""

    def fetch(self, id: str, into: RunDir) -> None:
        """Make the run's results so far readable on this machine, without its weights."""
