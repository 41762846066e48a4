"""The host's side of a sweep over several hosts. Its runs go through the host's own queue."""

import os
import time
from pathlib import Path

from msgspec import Struct

from rlaunch.common.errors import UserError
from rlaunch.launch import plan, start
from rlaunch.queue import submit
from rlaunch.queue.store import QueueDir
from rlaunch.remote import requests
from rlaunch.remote.record import locked
from rlaunch.remote.serving import area_of, stop_together
from rlaunch.runs import home
from rlaunch.runs.files import Record
from rlaunch.runs.presence import is_queued
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live, read_status

TICKET_FORMAT = 1


class Ticket(Struct, frozen=True, kw_only=True):
    """Written before its run is made, so that a request which comes twice finds the first one's run."""

    format: int = TICKET_FORMAT
    name: str | None  # None if it was withdrawn before a run was made
    is_made: bool = False


def _ticket(origin: str, ticket: str) -> Record[Ticket]:
    return Record(area_of(origin) / "tickets" / f"{home.tidy_name(ticket)}.json", Ticket, durable=True)


def _lock(origin: str) -> Path:
    return area_of(origin) / "tickets" / ".lock"


def _mark(ticket: str) -> str:
    """The last word of the run's recorded command. It tells the run from another that has its name."""
    return f"#{ticket}"


def _run_of(origin: str, ticket: str) -> RunDir | None:
    found = _ticket(origin, ticket).read()
    run = home.listed_run(found.name) if found and found.name else None
    manifest = run.manifest_file.read() if run else None
    return run if manifest and manifest.launches[0].command[-1] == _mark(ticket) else None


def _request(job: requests.Job, name: str | None) -> start.Request:
    log_dir = Path(job.log_dir) if job.log_dir else None
    return start.Request(
        job.profile, job.profile_name, name, job.mode, log_dir, command=[*job.command, _mark(job.ticket)],
        environ=plan.caller_environ() | job.environ, cwd=job.cwd, labels=job.labels,
    )  # fmt: skip


def start_job(request: requests.StartJob) -> requests.Seen:
    job, record = request.job, _ticket(request.origin, request.job.ticket)
    with locked(_lock(request.origin)):
        ticket, run = record.read(), _run_of(request.origin, job.ticket)
        # A ticket with a name and no run was begun by a process that was killed, as at a power cut.
        if run is None and (ticket is None or (ticket.name and not ticket.is_made)):
            name = home.next_run(job.name, Path(job.log_dir) if job.log_dir else None, numbered=True).name
            record.write(Ticket(name=name))
            run = submit.up(_request(job, name), queued=True, pooled=True).run
        elif run and run.manifest().id == job.resumes and not is_live(run):
            os.environ.update(job.environ)
            submit.resume(run, [], job.mode, queued=True)
        if run:
            record.write(Ticket(name=run.name, is_made=True))
    return _seen(request.origin, job.ticket)


def _seen(origin: str, ticket: str) -> requests.Seen:
    if run := _run_of(origin, ticket):
        return requests.Seen(read_status(run), run.manifest().id)
    found = _ticket(origin, ticket).read()
    return requests.Seen(was_made=found is not None and found.is_made)


def _keep_queue_going(runs: list[RunDir]) -> None:
    """After a reboot, nobody is there to continue it."""
    queue = QueueDir()
    if any(map(is_queued, runs)) and not queue.is_running():
        with queue.locked():
            queue.ensure_runner()


def _has_room(job: requests.Job) -> bool:
    request = _request(job, None)
    if submit.lacks(request.profile, request.environ, pooled=True):
        return False
    submit.up(request, dry_run=True, queued=True, pooled=True)  # a bad --python must not cost the sweep a run
    return True


def watch(request: requests.Watch) -> requests.Watched:
    runs = {ticket: _run_of(request.origin, ticket) for ticket in request.tickets}
    for ticket, reason in request.stops.items():
        if run := runs.get(ticket):
            run.end("stopped", reason)
    _keep_queue_going([run for run in runs.values() if run])
    deadline, has_room, refusal = time.monotonic() + request.seconds, False, None
    while True:
        try:
            has_room = request.offer is not None and _has_room(request.offer)
        except UserError as error:
            refusal = str(error)
        if has_room or refusal or time.monotonic() > deadline or not all(run and is_live(run) for run in runs.values()):
            return requests.Watched({ticket: _seen(request.origin, ticket) for ticket in runs}, has_room, refusal)
        time.sleep(0.5)


def stop_jobs(request: requests.StopJobs) -> requests.Watched:
    with locked(_lock(request.origin)):
        records = [_ticket(request.origin, ticket) for ticket in request.tickets]
        for record in records:
            if record.read() is None:
                record.write(Ticket(name=None))
    runs = [run for ticket in request.tickets if (run := _run_of(request.origin, ticket)) and is_live(run)]
    stop_together(runs, "its sweep was stopped")
    return requests.Watched({ticket: _seen(request.origin, ticket) for ticket in request.tickets})
