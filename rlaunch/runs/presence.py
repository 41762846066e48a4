"""Where a run's processes are, and so how to tell whether they are alive."""

import socket
import time

from rlaunch.runs import jobs
from rlaunch.runs.liveness import is_alive, last_beat, wait_while
from rlaunch.runs.records import END_STATES, Job, Manifest, ProcessRecord
from rlaunch.runs.rundir import RunDir

# A keeper writes its record every second. This allows for machines whose clocks disagree.
SILENT_MACHINE_SECONDS = 600
WATCH_SECONDS = 2.5

Verdict = tuple[str, str | None]  # a run's state, and the reason for it


class Presence:
    """A run that has no processes. A subclass says how the processes of one kind of place are found."""

    is_live = False
    is_on_this_machine = False

    def __init__(self, run: RunDir, manifest: Manifest) -> None:
        self.run, self.launch = run, manifest.launches[-1]

    def process(self, record: ProcessRecord) -> tuple[str, int | None]:
        """The true state of the process that `record` describes, and its pid."""
        return record.state if record.state in END_STATES else "stopped", None

    def verdict(self) -> Verdict | None:
        """For a run that has no outcome yet. None leaves it to the keeper's record."""
        return None


class Copied(Presence):
    """A copy's records describe its original's processes."""

    def verdict(self) -> Verdict:
        return "stopped", f"it is a copy of {self.launch.dir}"


class Queued(Presence):
    is_live = True

    def verdict(self) -> Verdict:
        return "queued", None


class Local(Presence):
    is_on_this_machine = True

    def __init__(self, run: RunDir, manifest: Manifest) -> None:
        super().__init__(run, manifest)
        if keeper := run.keeper.read():
            self.is_live = keeper.identity.is_alive() or any(r.supervisor.is_alive() for r in run.records().values())
        else:
            self.is_live = not run.outcome.exists() and self.launch.launcher.is_alive()

    def process(self, record: ProcessRecord) -> tuple[str, int | None]:
        pid = record.program.pid if record.program and is_alive(record.program) else None
        if record.state in END_STATES or record.supervisor.is_alive():
            return record.state, pid
        if pid or self.is_live:
            return "running" if pid else "restarting", pid
        return "stopped" if self.run.outcome.exists() else "failed", None

    def verdict(self) -> Verdict | None:
        if self.is_live:
            return None
        return "failed", f"its supervisors vanished: {self.launch.host} restarted, or they were all killed"


class Elsewhere(Presence):
    """On another machine that shares the home. Its pids mean nothing here."""

    is_live = True

    def process(self, record: ProcessRecord) -> tuple[str, int | None]:
        return record.state, None

    def verdict(self) -> Verdict:
        return "elsewhere", f"it is live on {self.launch.host}"


class InJob(Presence):
    """In a Slurm job. While the job runs, the records are kept true on its nodes."""

    def __init__(self, run: RunDir, manifest: Manifest, job: Job) -> None:
        super().__init__(run, manifest)
        self._job, self._state, self._keeper = job, jobs.state_of(run, job), run.keeper.read()
        self.is_live = not self._state.has_ended
        if self._state.is_running and self._keeper and self._keeper.interrupted:  # the records are of its last start
            self._state = jobs.JobState("REQUEUEING")

    def process(self, record: ProcessRecord) -> tuple[str, int | None]:
        if record.state in END_STATES or not self.is_live:
            return super().process(record)
        if not self._state.is_running:
            return "waiting", None
        return record.state, record.program.pid if record.program and record.state != "restarting" else None

    def verdict(self) -> Verdict | None:
        return jobs.verdict(self.run, self._job, self._state)


def _is_live_elsewhere(run: RunDir, manifest: Manifest) -> bool:
    """Call this only when none of the run's processes is alive on this machine."""
    if run.outcome.exists() and not run.unended_mark.exists():
        return False
    if manifest.launches[-1].host != socket.gethostname():
        written = max(map(last_beat, (run.keeper.path, run.outcome.path, run.manifest_file.path)))
        return time.time() - written < SILENT_MACHINE_SECONDS
    # Two machines may have one name. Then only a heartbeat that goes on tells the other from a reboot.
    keeper, before = run.keeper.read(), last_beat(run.keeper.path)
    if keeper is None or keeper.identity.is_of_this_boot() or time.time() - before > 4 * WATCH_SECONDS:
        return False
    return wait_while(lambda: last_beat(run.keeper.path) == before, run.keeper.path, WATCH_SECONDS)


def is_queued(run: RunDir) -> bool:
    """It stops being so at the moment that a keeper or a job has taken it over."""
    return run.queued_mark.exists() and not any(record.exists() for record in (run.outcome, run.keeper, run.job))


def presence_of(run: RunDir, manifest: Manifest) -> Presence:
    if run.is_copy():
        return Copied(run, manifest)
    if is_queued(run):
        return Queued(run, manifest)
    if job := run.job.read():
        return InJob(run, manifest, job)
    local = Local(run, manifest)
    return Elsewhere(run, manifest) if not local.is_live and _is_live_elsewhere(run, manifest) else local
