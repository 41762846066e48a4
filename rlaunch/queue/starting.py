"""How the runner starts a held run, and a sweep's next job."""

import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from rlaunch.common.errors import UserError
from rlaunch.config.load import flag_overrides
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.launch import resuming, start
from rlaunch.launch.executors import executor_for
from rlaunch.machine.cores import split_list
from rlaunch.queue import census
from rlaunch.queue.needs import Needs, needs_of
from rlaunch.queue.order import Turn
from rlaunch.queue.submit import gpus_value, remember_auto
from rlaunch.queue.sweep import SweepDir
from rlaunch.queue.sweep_jobs import SweepJobs
from rlaunch.runs import home
from rlaunch.runs.files import is_disk_full
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


@contextmanager
def as_caller(environ: Mapping[str, str]) -> Iterator[None]:
    """The runner serves many shells, and tmux and Slurm's commands read the variables of the one that asked."""
    own = dict(os.environ)
    os.environ.clear()
    os.environ.update({**environ, "RLAUNCH_HOME": own["RLAUNCH_HOME"]})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(own)


def problem_of(error: Exception) -> str:
    """A full disk is no fault of the run that met it, so the queue waits for that to pass."""
    if is_disk_full(error):
        raise error
    if not isinstance(error, UserError | OSError):
        traceback.print_exception(error)
    return str(error)


def release(run: RunDir, needs: Needs, turn: Turn) -> None:
    given = gpus_value(needs, turn.gpus)
    try:
        remember_auto(run, stored_profile(run), given)
        start.release(run, gpus=given)
    except Exception as error:
        problem = problem_of(error)
        if census.is_waiting(run):
            run.end("failed", f"it could not start: {problem}")
            run.forget_secrets()


class QueuedSweep:
    """Feeds one sweep's jobs to this machine, or to Slurm."""

    def __init__(self, folder: SweepDir, jobs: SweepJobs) -> None:
        self.folder, self.jobs = folder, jobs
        self.on_cluster = executor_for(jobs.attempt.mode).on_cluster
        self._measured: tuple[Profile, Needs] | None = None

    def _prepared(self, job: Profile) -> Profile:
        # Left alone, each of a script's runs would start a thread for every core.
        return replace(job, threads=job.threads or 1, python=job.python or self.jobs.attempt.python)

    def needs(self, draw: bool) -> Needs | None:
        """Of the next job that can start at all."""
        attempt = self.jobs.attempt
        while self.jobs.waiting:
            try:
                job = self._prepared(self.jobs.next_job(draw))
                if self._measured is None or self._measured[0] != job:
                    self._measured = job, Needs() if self.on_cluster else needs_of(job, attempt.environ, pooled=True)
                return self._measured[1]
            except (UserError, OSError) as error:
                self.jobs.skip(problem_of(error))
        return None

    def _hold(self) -> RunDir:
        sweep, attempt, index = self.folder.read(), self.jobs.attempt, self.jobs.waiting[0]
        job, name = self._prepared(self.jobs.next_job()), self.folder.run_name(index)
        code = self.folder.code if sweep.code else None
        if run := self.folder.run(index):
            if not is_live(run):
                gpus = flag_overrides({"--gpus": ("gpus", ",".join(split_list(job.gpus or "")) or None)})
                resuming.resume(run, gpus, attempt.mode, hold=True, environ=attempt.environ, code=code)
            return run
        log_dir = Path(sweep.log_dir) if sweep.log_dir else None
        self._clear_half_made(name, log_dir)
        request = start.Request(
            job, sweep.profile, name, attempt.mode, log_dir, command=["rlaunch", "sweep", self.folder.name],
            environ=attempt.environ, cwd=sweep.cwd, code=code, labels=sweep.labels,
        )  # fmt: skip
        self.folder.making.write(name)
        return start.up(request, hold=True).run

    def _clear_half_made(self, name: str, log_dir: Path | None) -> None:
        """A runner that was killed while it made this run's directory has left it without a manifest."""
        if self.folder.making.read() == name:
            run = home.listed_run(name) or (RunDir(log_dir / name) if log_dir else None)
            if run and not run.manifest_file.exists():
                home.delete_run(run)

    def start_next(self, turn: Turn) -> None:
        assert turn.entry.needs
        try:
            run = self._hold()
        except Exception as error:
            self.jobs.skip(problem_of(error))
            return
        self.jobs.spend_retry()
        if census.is_waiting(run):
            release(run, turn.entry.needs, turn)
        self.jobs.started()
