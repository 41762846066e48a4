"""Which runs of this home are live or queued on this machine."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from rlaunch.common.errors import UserError
from rlaunch.queue.needs import Claim, claim_of
from rlaunch.queue.store import this_machine
from rlaunch.runs import home
from rlaunch.runs.files import try_lock
from rlaunch.runs.presence import is_queued, presence_of
from rlaunch.runs.records import END_STATES
from rlaunch.runs.rundir import RunDir


def _has_keeper(run: RunDir) -> bool:
    if not run.keeper_lock.exists():
        return False
    if lock := try_lock(run.keeper_lock):
        lock.close()
    return lock is None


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
    return list(filter(holds_resources, home.unended_runs()))


def claims_of(runs: Iterable[RunDir]) -> Iterator[Claim]:
    for run in runs:
        try:
            yield claim_of(run)
        except (UserError, OSError):  # a damaged run that is live keeps at least a core busy
            yield Claim(name=run.name)


def waiting_runs() -> Iterator[RunDir]:
    for run in home.unended_runs():
        with suppress(UserError, OSError):
            if is_waiting(run) and not run.is_copy() and run.manifest().launches[-1].host == this_machine():
                yield run
