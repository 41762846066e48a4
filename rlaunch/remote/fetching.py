"""Copying a run's results from a host."""

import itertools
import time
from typing import Literal

from rlaunch.common.errors import RunError
from rlaunch.remote.hosts import Host
from rlaunch.remote.record import locked
from rlaunch.remote.requests import Find
from rlaunch.runs import home
from rlaunch.runs.records import Outcome
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus

# The host's variables are in `private`, and hooks in `.notify`. `state` and the job name processes that mean nothing
# here. The profile's `environ` does come, readable by its owner alone, since `compare` tells runs apart by it.
_LEFT_THERE = ("/private", "/.notify", "/.before-resume*", "/.lock", "/state", "/job.json", "/job.sh", ".*.draft")
_HEAVY = ("*.pt", "*.pth", "*.ckpt", "*.zip", "*.pkl", "*.safetensors", "/checkpoints", "/traces", "/tb/clips")


def _set_aside(copy: RunDir) -> None:
    later = (copy.path.with_name(f"{copy.path.name}.{number}") for number in itertools.count(1))
    copy.path.rename(next(path for path in later if not path.exists()))


def copy_run(host: Host, status: RunStatus, copy: RunDir, weights: bool) -> None:
    """Links are left out, since they could lead anywhere on this machine."""
    left = _LEFT_THERE if weights else _LEFT_THERE + _HEAVY
    with locked(copy.path.with_name(f".{copy.path.name}.lock")):
        before = copy.manifest_file.read()
        if before and before.launches[0].time != status.started:  # its name has been given to another run there
            _set_aside(copy)
        copy.path.mkdir(exist_ok=True)
        options = [f"--exclude={pattern}" for pattern in left]
        host.connection.receive(status.dir, copy.path, "--delete-delay", "--delay-updates", *options)
        if copy.outcome.read() is None:  # or the copy, which has no processes, would read as failed
            state: Literal["failed", "stopped"] = "failed" if status.state == "failed" else "stopped"
            reason = status.reason if status.has_ended else f"it was fetched while {status.state} on {host.name}"
            copy.outcome.write(Outcome(state, reason or "", time.time()))


def fetch(host: Host, name: str, weights: bool) -> list[RunDir]:
    """One run, or a sweep's. The copies are outside this home's list of runs, so they are not trusted to run code."""
    copies = []
    for status in host.ask(Find(name), list[RunStatus]):
        if not home.is_valid_name(status.name):
            raise RunError(f"Give the name of the run in {status.dir}, as `rlaunch status --host {host.name}` has it.")
        if status.state != "queued":
            copies.append(home.fetched_run(host.name, status.name))
            copy_run(host, status, copies[-1], weights)
    if not copies:
        raise RunError(f"{name} has not started yet on {host.name}, so there is nothing to fetch.")
    return copies
