"""The host's side of each request. It is a process that ssh starts, and nothing stays behind to listen."""

import inspect
import os
import secrets
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.cli import hosts, listing, options
from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.config.stored import stored_profile
from rlaunch.launch import plan, start
from rlaunch.launch.runner_start import start_runner
from rlaunch.launch.shutdown import ask_to_stop, stop_run
from rlaunch.queue import control, submit, sweep
from rlaunch.queue.sweep import SweepDir
from rlaunch.runs import home
from rlaunch.runs.files import Record, replacing
from rlaunch.runs.presence import is_queued
from rlaunch.runs.records import Cause
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, is_live, read_status
from rlaunch.targets import requests
from rlaunch.targets.hosts import describe_own, locked
from rlaunch.targets.target import Job, Report

UNCLAIMED_SECONDS = 3600
STOPS_AT_ONCE = 32
_SAME_VERSION = "Install one version of rlaunch on both machines: `rlaunch doctor --host NAME` prints the command."

Command = Callable[..., None]


def _area(origin: str) -> Path:
    """Holds all that one home has sent here."""
    return home.home() / "sent" / home.tidy_name(origin)


def _hang_up_with_caller() -> None:
    """Without a terminal, sshd tells a command nothing when its caller goes. It only closes the pipes."""

    def await_closing() -> None:
        closing = select.poll()
        closing.register(sys.stdout.fileno(), select.POLLHUP)
        closing.poll()
        os.kill(os.getpid(), signal.SIGHUP)

    if not sys.stdout.isatty():
        threading.Thread(target=await_closing, daemon=True).start()


# Commands


def _stored_call(origin: str, name: str) -> Record[requests.Call]:
    return Record(_area(origin) / "commands" / f"{home.tidy_name(name)}.json", requests.Call, private=True)


def _prepare(request: requests.Prepare) -> requests.Prepared:
    area = _area(request.origin)
    area.mkdir(mode=0o700, parents=True, exist_ok=True)
    earlier = max(area.glob("code/*"), key=lambda path: path.stat().st_ctime, default=None)
    folder = area / "code" / home.tidy_name(request.digest or "none")
    cwd = folder / request.cwd
    if request.digest:
        cwd.mkdir(parents=True, exist_ok=True)
    profiles = area / "profiles" / sha256(ascii(request.profiles).encode()).hexdigest()[:12]
    for name, text in request.profiles.items():
        profiles.mkdir(parents=True, exist_ok=True)
        with replacing(profiles / name, private=True) as file:
            file.write(os.fsencode(text))
    stored = None
    if call := request.call:
        for path in area.glob("commands/*"):  # left by a link that dropped
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > UNCLAIMED_SECONDS:
                    path.unlink()
        arguments = dict(call.arguments)
        if request.profiles:
            own = str(profiles / next(iter(request.profiles)))
            arguments[request.parameter] = [own] if isinstance(arguments.get(request.parameter), list) else own
        stored = requests.StoredCall(secrets.token_hex(8))
        (record := _stored_call(request.origin, stored.name)).path.parent.mkdir(exist_ok=True)
        record.write(replace(call, arguments=arguments, cwd=str(cwd) if request.digest else None))
    return requests.Prepared(str(folder), str(cwd), earlier.name if earlier and earlier != folder else None, stored)


def _claim(request: requests.StoredCall) -> requests.Call:
    record = _stored_call(request.origin, request.name)
    if (call := record.read()) is None:
        raise RunError("The command waited here for over an hour, or has been carried out already. Give it again.")
    record.remove()
    return call


def typed_arguments(command: Command, given: dict[str, Any]) -> dict[str, Any]:
    """A value for each of the command's parameters, in that parameter's type."""
    parameters = inspect.signature(command).parameters
    if unknown := sorted(given.keys() - parameters.keys()):
        raise RunError(f"The rlaunch on this host does not know '{unknown[0]}'. {_SAME_VERSION}")
    try:
        return {
            name: msgspec.convert(given[name], one.annotation, dec_hook=lambda kind, value: kind(value))
            if name in given or one.default is one.empty
            else one.default
            for name, one in parameters.items()
        }
    except (KeyError, ValueError) as error:
        raise RunError(f"The rlaunch on this host takes other arguments ({error}). {_SAME_VERSION}") from None


def _carry_out(call: requests.Call, command: Command | None) -> None:
    if command is None:
        raise RunError(f"The rlaunch on this host has no command '{call.command}'. {_SAME_VERSION}")
    sys.argv[1:] = call.typed
    os.environ.update(call.environ)
    if call.cwd:
        os.chdir(call.cwd)
        os.environ["PWD"] = call.cwd
    if not call.outlives_link:
        _hang_up_with_caller()
    flat = options.with_flag_groups(command)
    flat(**typed_arguments(flat, call.arguments))


# Runs


def _is_from(origin: str, cwd: str) -> bool:
    """What was sent here works in the folder of its code, which tells whose it is."""
    return Path(os.path.realpath(cwd)).is_relative_to(os.path.realpath(_area(origin)))


def _runs_of(origin: str, names: list[str]) -> list[RunDir]:
    """Hosts that share a home each answer for their own runs."""
    wanted, here, found = set(names), socket.gethostname(), []
    for run in home.all_runs():
        with suppress(UserError, OSError):  # a damaged run must not hide the others
            manifest = run.manifest()
            if run.name in wanted or _is_from(origin, manifest.cwd):
                is_here = manifest.launches[-1].host == here or run.job.exists()
                found += [run] * (is_here or (run.name in wanted and not is_live(run)))
    return found


def _list_runs(request: requests.ListRuns) -> requests.Listed:
    statuses = []
    for run in _runs_of(request.origin, request.names):
        with suppress(UserError, OSError):
            statuses.append(read_status(run))
    return requests.Listed(statuses, [folder.name for folder in sweep.all_sweeps()])


def _find(request: requests.Find) -> list[RunStatus]:
    return [read_status(run) for run in sweep.runs_named(request.name)]


def _inputs_of(request: requests.InputsOf) -> requests.Inputs:
    profiles, parcels, sent = [], set[str](), Path(os.path.realpath(_area(request.origin) / "code"))
    with suppress(UserError):  # the command itself will say what is wrong
        profiles += [job for name in request.names if (folder := sweep.named(name)) for job in folder.read().jobs]
        for run, _ in listing.pick(request.names, msgspec.convert(request.filters, listing.Filters)):
            with suppress(UserError):
                profiles.append(stored_profile(run))
                if (cwd := Path(os.path.realpath(run.manifest().cwd))).is_relative_to(sent):
                    parcels.update(cwd.relative_to(sent).parts[:1])
    return requests.Inputs(sorted({name for one in profiles for name in one.send_environ}), sorted(parcels))


def _stop_together(runs: list[RunDir], reason: str, kill_after: float | None, sweeps: Iterable[SweepDir] = ()) -> None:
    """So that they save at the same time, and none starts in another's place. One's trouble holds up no other."""
    for run in sorted(runs, key=is_queued, reverse=True):
        with suppress(UserError, OSError):  # `stop_run` meets it again
            ask_to_stop(run, reason, kill_after=kill_after)
    stops: list[Callable[[], None]] = [partial(control.stop, folder, kill_after) for folder in sweeps]
    stops += [partial(stop_run, run, reason, kill_after=kill_after) for run in runs]
    with ThreadPoolExecutor(STOPS_AT_ONCE) as pool:
        for stop in [*map(pool.submit, stops)]:
            stop.result()


def _stop_all(request: requests.StopAll) -> list[RunStatus]:
    live, sweeps = [run for run in _runs_of(request.origin, request.names) if is_live(run)], []
    for folder in sweep.live_sweeps():
        with suppress(UserError):
            sweeps += [folder] * _is_from(request.origin, folder.read().cwd)
    _stop_together(live, "`rlaunch down` was run", request.timeout, sweeps)
    return [read_status(run) for run in live]


# The jobs of another machine's sweep


class JobRecord(Struct, frozen=True, kw_only=True):
    """Written before its run is made, so that a request which comes twice finds the first one's run."""

    format: int = 1
    name: str | None  # None if it was withdrawn before a run was made
    is_made: bool = False


def _job_record(origin: str, id: str) -> Record[JobRecord]:
    return Record(_area(origin) / "tickets" / f"{home.tidy_name(id)}.json", JobRecord, durable=True)


def _job_lock(origin: str, id: str) -> Path:
    return _job_record(origin, id).path.with_suffix(".lock")


def _run_of(origin: str, id: str) -> RunDir | None:
    """The id ends the run's recorded command, which tells the run from another that has since got its name."""
    found = _job_record(origin, id).read()
    run = home.listed_run(found.name) if found and found.name else None
    manifest = run.manifest_file.read() if run else None
    return run if manifest and manifest.launches[0].command[-1] == f"#{id}" else None


def _seen(origin: str, id: str) -> requests.Seen:
    if run := _run_of(origin, id):
        report = Report(sweep.state_of(run), run.name, run.manifest().id)
        return requests.Seen(report, read_status(run))  # in this order, so that an ended run's status is final
    found = _job_record(origin, id).read()
    return requests.Seen(Report("removed" if found and found.is_made else "unstarted"))


def _request_for(job: Job, name: str | None) -> start.Request:
    return start.Request(
        job.profile, job.profile_name, name, job.mode, Path(job.log_dir) if job.log_dir else None,
        command=["rlaunch", "sweep", job.sweep, "--hosts", f"#{job.id}"], environ=plan.caller_environ() | job.environ,
        cwd=job.cwd, labels=job.labels,
    )  # fmt: skip


def _lacks(request: requests.Lacks) -> str:
    wanted = _request_for(request.job, None)
    if lack := submit.lacks(wanted.profile, wanted.environ, pooled=True, cwd=wanted.cwd):
        return lack
    submit.up(wanted, dry_run=True, queued=True, pooled=True)  # a bad --python must not cost the sweep a run
    return ""


def _start(request: requests.Start) -> requests.Seen:
    origin, job = request.origin, request.job
    with locked(_job_lock(origin, job.id)):
        record, run = _job_record(origin, job.id), _run_of(origin, job.id)
        # A record with a name and no run was begun by a process that was killed, as at a power cut.
        if run is None and ((found := record.read()) is None or (found.name and not found.is_made)):
            name = home.next_run(job.name, Path(job.log_dir) if job.log_dir else None, numbered=True).name
            record.write(JobRecord(name=name))
            run = submit.up(_request_for(job, name), queued=True, pooled=True).run
        elif run and run.manifest().id == job.resumes and not is_live(run):
            os.environ.update(job.environ)
            submit.resume(run, [], job.mode, queued=True)
        if run:
            record.write(JobRecord(name=run.name, is_made=True))
    return _seen(origin, job.id)


def _poll(request: requests.Poll) -> dict[str, requests.Seen]:
    _hang_up_with_caller()
    runs = [_run_of(request.origin, id) for id in request.ids]
    if any(run and is_queued(run) for run in runs):
        start_runner()  # after a reboot, nobody is there to continue the queue
    deadline = time.monotonic() + request.seconds
    while time.monotonic() < deadline and all(run and is_live(run) for run in runs):
        time.sleep(0.25)
    return {id: _seen(request.origin, id) for id in request.ids}


def _stop(request: requests.Stop) -> dict[str, requests.Seen]:
    origin = request.origin
    for id in request.ids:
        with locked(_job_lock(origin, id)):
            if _run_of(origin, id) is None and _seen(origin, id).report.state == "unstarted":
                _job_record(origin, id).write(JobRecord(name=None))
    live = [run for id in request.ids if (run := _run_of(origin, id)) and is_live(run)]
    _stop_together([run for run in live if request.wait or is_queued(run)], request.reason, request.kill_after)
    for run in () if request.wait else live:
        ask_to_stop(run, request.reason, Cause.PRUNED)
    return {id: _seen(origin, id) for id in request.ids}


_HANDLERS: dict[type[requests.Request], Callable[[Any], object]] = {
    requests.Describe: lambda request: describe_own(),
    requests.Prepare: _prepare,
    requests.ListRuns: _list_runs,
    requests.Find: _find,
    requests.InputsOf: _inputs_of,
    requests.StopAll: _stop_all,
    requests.Lacks: _lacks,
    requests.Start: _start,
    requests.Poll: _poll,
    requests.Stop: _stop,
}


def _understood(text: str, kinds: Iterable[type[requests.Request]]) -> requests.Request:
    try:
        fields = requests.decode(text, dict[str, Any])
        if fields["format"] == requests.REQUEST_FORMAT:
            return msgspec.convert(fields, {kind.__name__: kind for kind in kinds}[fields["type"]])
        problem = f"it has format {fields['format']}, not {requests.REQUEST_FORMAT}"
    except (KeyError, ValueError) as error:
        problem = str(error)
    raise RunError(f"The rlaunch on this host cannot read the request ({problem}). {_SAME_VERSION}")


def answer_to(text: str) -> requests.Answer:
    try:
        request = _understood(text, _HANDLERS)
        return requests.Answer(_HANDLERS[type(request)](request))
    except UserError as error:
        return requests.Answer(error=str(error), exit_status=error.exit_status, may_pass=isinstance(error, TryLater))
    except OSError as error:
        return requests.Answer(error=f"{error}.", exit_status=1, may_pass=True)


def server(command_named: Callable[[str], Command | None]) -> Command:
    """The hidden command with which another machine's rlaunch starts this one.

    A call comes as its argument, since the command may need the terminal. Any other request comes on standard input.
    """

    def serve(text: Annotated[str | None, typer.Argument()] = None) -> None:
        hosts.is_serving = True
        if text is None:
            print(f"{requests.ANSWER_MARK}{requests.encode(answer_to(sys.stdin.read()))}")
            return
        call = _understood(text, [requests.Call, requests.StoredCall])
        if isinstance(call, requests.StoredCall):
            call = _claim(call)
        assert isinstance(call, requests.Call)
        _carry_out(call, command_named(call.command))

    return serve
