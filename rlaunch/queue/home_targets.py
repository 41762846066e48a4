"""The two targets that keep a sweep's runs in this home: this machine, and Slurm. A job's id is its run's name."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from rlaunch.common.errors import TryLater
from rlaunch.config.load import flag_overrides
from rlaunch.config.schema import Profile
from rlaunch.launch import resuming, start
from rlaunch.launch.shutdown import ask_to_stop, stop_run
from rlaunch.queue import submit
from rlaunch.queue.line import Reservation, require_space
from rlaunch.queue.room import Needs, is_waiting, needs_of
from rlaunch.queue.sweep import SweepDir, state_of
from rlaunch.runs import home
from rlaunch.runs.liveness import Identity, is_alive
from rlaunch.runs.records import Cause
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live
from rlaunch.targets.target import Job, Report

STOPS_AT_ONCE = 32


class HomeTarget:
    """A run is first made and held, and then started, so that a runner killed in between makes no second one."""

    name = "this home"

    def __init__(self, folder: SweepDir, kill_after: float | None = None) -> None:
        self._folder, self._kill_after = folder, kill_after
        self._keepers: dict[str, Identity] = {}

    def lacks(self, job: Job) -> str | None:
        return None

    def _hold(self, job: Job) -> RunDir:
        folder, sweep, log_dir = self._folder, self._folder.read(), Path(job.log_dir) if job.log_dir else None
        code = Path(job.code) if job.code else None
        require_space(log_dir or folder.path)
        if (index := folder.index_of(job.id)) is not None and (run := folder.run(index)):
            if not is_live(run):
                gpus = flag_overrides({"--gpus": ("gpus", submit.asked_gpus(job.profile))})
                code = None if run.manifest().rerun_of else code  # it was made to run later code
                resuming.resume(run, gpus, job.mode, hold=True, environ=job.environ, code=code)
            return run
        if folder.making.read() == job.name:  # a runner that was killed meanwhile has left it without a manifest
            half_made = home.listed_run(job.name) or (RunDir(log_dir / job.name) if log_dir else None)
            if half_made and not half_made.manifest_file.exists():
                home.delete_run(half_made)
        folder.making.write(job.name)
        request = start.Request(
            job.profile, job.profile_name, job.name, job.mode, log_dir, command=["rlaunch", "sweep", job.sweep],
            environ=job.environ, cwd=job.cwd, code=code, labels=job.labels, sweep=job.sweep, after_dir=sweep.after_dir,
        )  # fmt: skip
        return start.up(request, hold=True).run

    def start(self, job: Job, gpus: str | None = None) -> Report:
        if is_waiting(run := self._hold(job)):
            submit.start_held(run, gpus)
        return Report("live", run.name)

    def _report(self, name: str) -> Report:
        if is_alive(self._keepers.get(name)):  # this is asked several times a second
            return Report("live", name)
        if (run := home.listed_run(name)) is None:
            return Report("removed")
        with suppress(OSError):
            if not run.job.exists() and (keeper := run.keeper.read()):
                self._keepers[name] = keeper.identity
        return Report(state_of(run), name)

    def poll(self, ids: Sequence[str]) -> dict[str, Report]:
        return {name: self._report(name) for name in ids}

    def stop(self, ids: Sequence[str], reason: str, wait: bool) -> dict[str, Report]:
        runs = list(filter(None, map(home.listed_run, ids)))
        if wait:
            with ThreadPoolExecutor(STOPS_AT_ONCE) as pool:
                list(pool.map(lambda run: stop_run(run, reason, kill_after=self._kill_after), runs))
        else:
            for run in runs:
                ask_to_stop(run, reason, Cause.PRUNED)
        return self.poll(ids)

    def fetch(self, id: str, into: RunDir) -> None:
        """Its results are here already."""


class Slurm(HomeTarget):
    """Slurm finds the room itself. It refuses a job that is over the user's limit, and that one is tried again."""

    name = "Slurm"


class ThisMachine(HomeTarget):
    """The sweep has one place in the machine's line. When its turn comes, the runner reserves the room."""

    name = "this machine"

    def __init__(self, folder: SweepDir, kill_after: float | None = None) -> None:
        super().__init__(folder, kill_after)
        self.needs: Needs | None = None
        self._measured: Profile | None = None
        self.turn: tuple[Needs, Reservation] | None = None

    def lacks(self, job: Job) -> str | None:
        if job.profile != self._measured:
            self.needs, self._measured = needs_of(job.profile, job.environ, pooled=True, cwd=job.cwd), job.profile
        return None if (turn := self.turn) and turn[0] == self.needs else "its turn"

    def start(self, job: Job, gpus: str | None = None) -> Report:
        if (turn := self.turn) is None:
            raise TryLater("its turn")
        return super().start(job, submit.gpus_value(turn[0], turn[1].claim.gpus))
