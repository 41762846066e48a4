"""Which runs of this home are live or queued on this machine."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.queue.needs import Claim, claim_of, needs_of
from rlaunch.queue.store import JOB_VARIABLE, Entry, QueueDir, queue_name
from rlaunch.queue.sweep import going_sweep_of, live_sweeps
from rlaunch.runs import home
from rlaunch.runs.files import try_lock
from rlaunch.runs.presence import is_queued, presence_of
from rlaunch.runs.records import END_STATES
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted


def _has_keeper(run: RunDir) -> bool:
    if not run.keeper_lock.exists():
        return False
    if lock := try_lock(run.keeper_lock):
        lock.close()
    return lock is None


def _environ(run: RunDir) -> dict[str, str]:
    with suppress(OSError):
        return run.caller_environ.read() or {}
    return {}


def is_waiting(run: RunDir) -> bool:
    """A run also reads as queued for the moment between its keeper's start and the keeper's first record."""
    return is_queued(run) and not _has_keeper(run)


def holds_resources(run: RunDir) -> bool:
    """Until its programs have ended, which is a little before rlaunch has cleared up after them."""
    try:
        if is_queued(run):
            return _has_keeper(run)
        manifest = run.manifest()
        if run.job.exists():  # its processes are on the cluster's nodes
            return False
        presence = presence_of(run, manifest)
        if not (presence.is_live and presence.is_on_this_machine):
            return False
        records = (run.record(member.name).read() for member in manifest.members if not member.optional)
        return not all(record and record.state in END_STATES for record in records)
    except (UserError, OSError):
        return False


def busy_runs() -> list[RunDir]:
    """Inside a Slurm job, only that job's. Others on its node have cores and GPUs of their own."""
    job, runs = os.environ.get(JOB_VARIABLE), filter(holds_resources, home.unended_runs())
    return [run for run in runs if not job or _environ(run).get(JOB_VARIABLE) == job]


def claims_of(runs: Iterable[RunDir]) -> Iterator[Claim]:
    for run in runs:
        try:
            yield claim_of(run)
        except Exception:  # a damaged run that is live keeps at least a core busy
            yield Claim(name=run.name)


def waiting_runs(queue: QueueDir) -> Iterator[RunDir]:
    for run in home.unended_runs():
        with suppress(UserError, OSError):
            is_held = is_waiting(run) and not run.is_copy()
            if is_held and queue_name(run.manifest().launches[-1].host, _environ(run)) == queue.name:
                yield run


def strays(queue: QueueDir) -> Iterator[Entry]:
    """Entries for whatever should have one, as after a command that was killed or a file that was damaged."""
    for folder in live_sweeps():
        with suppress(OSError):
            attempt = folder.attempt.read()
            if attempt and attempt.queue == queue.name and not queue.record("sweep", folder.name).read():
                yield Entry(kind="sweep", name=folder.name)
    for run in waiting_runs(queue):
        if queue.record("run", run.name).read() or going_sweep_of(run) or not is_trusted(run):
            continue
        with suppress(UserError, OSError):
            launch = run.manifest().launches[-1]
            if not launch.launcher.is_alive():  # or it is about to add the entry itself
                needs = needs_of(stored_profile(run, with_environ=True), _environ(run))
                yield Entry(kind="run", name=run.name, needs=needs, since=launch.time)
