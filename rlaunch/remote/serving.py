"""The host's side of each request. It is a process that ssh starts, and nothing stays behind to listen."""

import glob
import os
import platform
import secrets
import select
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

import rlaunch
from rlaunch.common.errors import RunError, UserError
from rlaunch.common.references import import_object
from rlaunch.config.stored import stored_profile
from rlaunch.launch.snapshot.record import digest_of, hash_of
from rlaunch.queue import sweep
from rlaunch.remote import requests
from rlaunch.runs import home
from rlaunch.runs.files import Record, replacing
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, is_live, read_status

UNCLAIMED_SECONDS = 3600
STOPS_AT_ONCE = 32


def area_of(origin: str) -> Path:
    """Holds all that one home has sent here."""
    return home.home() / "sent" / home.tidy_name(origin)


def _stored(origin: str, name: str) -> Record[requests.Command]:
    return Record(area_of(origin) / "commands" / f"{home.tidy_name(name)}.json", requests.Command, private=True)


def prepare(request: requests.Prepare) -> requests.Prepared:
    area = area_of(request.origin)
    area.mkdir(mode=0o700, parents=True, exist_ok=True)
    earlier = max(area.glob("code/*"), key=lambda path: path.stat().st_ctime, default=None)
    folder = area / "code" / home.tidy_name(request.digest or "none")
    cwd = folder / request.cwd
    if request.digest:
        cwd.mkdir(parents=True, exist_ok=True)
    profiles = area / "profiles" / digest_of(request.profiles.items())
    for name, text in request.profiles.items():
        profiles.mkdir(parents=True, exist_ok=True)
        with replacing(profiles / name, private=True) as file:
            file.write(os.fsencode(text))
    stored = None
    if command := request.command:
        for path in area.glob("commands/*"):  # left by a link that dropped
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > UNCLAIMED_SECONDS:
                    path.unlink()
        values = dict(command.values)
        if request.profiles:
            own = str(profiles / next(iter(request.profiles)))
            values[request.parameter] = [own] if isinstance(values.get(request.parameter), list) else own
        stored = requests.StoredCommand(secrets.token_hex(8))
        (record := _stored(request.origin, stored.name)).path.parent.mkdir(exist_ok=True)
        record.write(replace(command, values=values, cwd=str(cwd) if request.digest else None))
    return requests.Prepared(str(folder), str(cwd), earlier.name if earlier and earlier != folder else None, stored)


def claim(request: requests.StoredCommand) -> requests.Command:
    record = _stored(request.origin, request.name)
    if (command := record.read()) is None:
        raise RunError("The command waited here for over an hour, or has been carried out already. Give it again.")
    record.remove()
    return command


def _is_from(origin: str, cwd: str) -> bool:
    """What was sent here works in the folder of its code, which tells whose it is."""
    return Path(os.path.realpath(cwd)).is_relative_to(os.path.realpath(area_of(origin)))


def _runs_of(origin: str, names: list[str]) -> list[RunDir]:
    """Hosts that share a home each answer for their own runs."""
    wanted, here, found = set(names), socket.gethostname(), []
    for run in home.all_runs():
        manifest = run.manifest_file.read()
        if manifest and (run.name in wanted or _is_from(origin, manifest.cwd)):
            is_here = manifest.launches[-1].host == here
            found += [run] * (is_here or (run.name in wanted and not is_live(run)))
    return found


def survey(request: requests.Survey) -> requests.Surveyed:
    statuses = []
    for run in _runs_of(request.origin, request.names):
        with suppress(UserError, OSError):  # a damaged run must not hide the others
            statuses.append(read_status(run))
    return requests.Surveyed(statuses, [folder.name for folder in sweep.all_sweeps()])


def find(request: requests.Find) -> list[RunStatus]:
    return [read_status(run) for run in sweep.runs_named(request.name)]


def variables_of(request: requests.VariablesOf) -> list[str]:
    if folder := sweep.named(request.name):
        return sorted({name for job in folder.read().jobs for name in job.send_environ})
    try:
        return list(stored_profile(home.choose_run(request.name, prefer=lambda run: not is_live(run))).send_environ)
    except UserError:  # the command itself will say what is wrong
        return []


def stop_all(request: requests.StopAll) -> list[RunStatus]:
    from rlaunch.queue import sweep_control

    live = [run for run in _runs_of(request.origin, request.names) if is_live(run)]
    for folder in sweep.live_sweeps():
        with suppress(UserError):
            if _is_from(request.origin, folder.read().cwd):
                sweep_control.stop(folder)
    stop_together(live, "`rlaunch down` was run")
    return [read_status(run) for run in live]


def stop_together(runs: list[RunDir], reason: str) -> None:
    """So that they save at the same time, and none starts from the queue in another's place."""
    from rlaunch.launch.shutdown import stop_run

    with ThreadPoolExecutor(STOPS_AT_ONCE) as pool:
        list(pool.map(lambda run: stop_run(run, reason), runs))


def describe(request: requests.Describe) -> requests.Description:
    from importlib.metadata import version

    package = Path(rlaunch.__file__).parent
    names = sorted(glob.glob("**/*.py", root_dir=package, recursive=True))  # unlike Path.glob, it follows links
    source = digest_of((name, hash_of(package / name)) for name in names)
    has_rsync = bool(shutil.which("rsync"))
    return requests.Description(version("rlaunch"), source, sys.executable, platform.python_version(), has_rsync)


def hang_up_with_caller() -> None:
    """Without a terminal, sshd tells a command nothing when its caller goes. It only closes the pipes."""

    def await_closing() -> None:
        closing = select.poll()
        closing.register(sys.stdout.fileno(), select.POLLHUP)
        closing.poll()
        os.kill(os.getpid(), signal.SIGHUP)

    if not sys.stdout.isatty():
        threading.Thread(target=await_closing, daemon=True).start()


# By name, so that a poll does not import what only a sweep needs.
_HANDLERS: dict[type[requests.Request], str] = {
    requests.Prepare: "serving:prepare",
    requests.Survey: "serving:survey",
    requests.Find: "serving:find",
    requests.VariablesOf: "serving:variables_of",
    requests.StopAll: "serving:stop_all",
    requests.Describe: "serving:describe",
    requests.Watch: "serving_sweeps:watch",
    requests.StartJob: "serving_sweeps:start_job",
    requests.StopJobs: "serving_sweeps:stop_jobs",
}


def _understood(text: str) -> requests.Request:
    try:
        request: requests.Request = requests.decode(text, requests.AnyRequest)  # type: ignore[arg-type]
    except ValueError as error:
        raise RunError(
            f"This rlaunch cannot read the request ({error}). Install one version on both machines."
        ) from None
    if request.format > requests.REQUEST_FORMAT:
        raise RunError("This rlaunch is older than the one that asks. Install one version on both machines.")
    return request


def serve(text: str) -> requests.Command | None:
    """Print the answer to a request. A command line is returned instead, for the caller to carry out."""
    try:
        request = _understood(text)
        if isinstance(request, requests.Command | requests.StoredCommand):
            return claim(request) if isinstance(request, requests.StoredCommand) else request
        if isinstance(request, requests.Watch):  # it only waits, which is of no use once its caller has gone
            hang_up_with_caller()
        answer = requests.Answer(import_object(f"rlaunch.remote.{_HANDLERS[type(request)]}")(request))
    except UserError as error:
        answer = requests.Answer(error=str(error), exit_status=error.exit_status)
    except OSError as error:
        answer = requests.Answer(error=f"{error}.", exit_status=1)
    print(f"{requests.ANSWER_MARK}{requests.encode(answer)}")
    if answer.exit_status:
        sys.exit(answer.exit_status)
    return None
