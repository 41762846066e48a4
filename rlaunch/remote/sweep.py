"""A sweep over several hosts: which host has each run, and starting and stopping the process that hands them out."""

import secrets
import shutil
import subprocess
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import RunError, UserError
from rlaunch.common.own_module import own_module_argv
from rlaunch.config.schema import Profile
from rlaunch.keeper import process_tree
from rlaunch.launch import plan
from rlaunch.queue import sweep_control
from rlaunch.queue.sweep import Attempt, Sweep, SweepDir
from rlaunch.queue.sweep_jobs import JobState, require_optuna, unfinished
from rlaunch.remote import fetching, requests, sending, survey
from rlaunch.remote.hosts import Host, named_variables
from rlaunch.remote.record import host_names, locked
from rlaunch.runs import home
from rlaunch.runs.files import Record
from rlaunch.runs.identity import Identity, is_alive
from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus

SPREAD_FORMAT = 1
STOP_SECONDS = 600


class Spread(Struct, frozen=True, kw_only=True):
    format: int = SPREAD_FORMAT
    hosts: list[str]
    parcel: sending.Parcel


class Placement(Struct, frozen=True, kw_only=True):
    """Written before the host is asked. From then on the run is that host's, for only it can say if it was made."""

    format: int = SPREAD_FORMAT
    host: str
    ticket: str
    state: JobState = "live"
    run: str | None = None  # its name on the host, which adds a number to one that is taken
    unconfirmed: Profile | None = None  # kept until the host has said that it has the run
    launch: str | None = None  # the id under which it last ended
    stop: str | None = None  # why it is to stop


class HostRuns:
    """The runs of a sweep as its hosts last reported them."""

    def __init__(self, folder: SweepDir) -> None:
        self.folder = folder
        self.record = Record(folder.hosts_file, Spread, durable=True)
        self.driver = Record(folder.path / "driver.json", Identity)
        self.silent = Record(folder.path / "silent-hosts.json", dict[str, str])
        self.lock, self._placed = folder.path / "driver.lock", folder.path / "placed"
        self.placements: dict[int, Placement] = {}

    def spread(self) -> Spread:
        spread = self.record.read()
        if spread is None or spread.format > SPREAD_FORMAT:
            raise RunError(f"{self.record.path} is damaged, or needs a newer rlaunch. Use another --name.")
        return spread

    def _placement(self, index: int) -> Record[Placement]:
        return Record(self._placed / f"{index}.json", Placement, private=True, durable=True)

    def load(self) -> "HostRuns":
        self.placements = {}
        for path in self._placed.glob("[0-9]*.json"):
            if placement := self._placement(int(path.stem)).read():
                self.placements[int(path.stem)] = placement
            elif path.exists():  # to take it for unstarted could make its run twice
                raise RunError(f"{path} is damaged. Delete it to have that run made anew.")
        return self

    def put(self, index: int, placement: Placement | None) -> None:
        if placement:
            self._placed.mkdir(exist_ok=True)
            self._placement(index).write(placement)
            self.placements[index] = placement
        else:
            self._placement(index).remove()
            del self.placements[index]

    def change(self, index: int, **changes: Any) -> None:
        self.put(index, replace(self.placements[index], **changes))

    def live_on(self, host: str) -> dict[int, Placement]:
        return {index: one for index, one in self.placements.items() if one.host == host and one.state == "live"}

    def state(self, index: int) -> JobState:
        return self.placements[index].state if index in self.placements else "unstarted"

    def stop(self, index: int, reason: str) -> None:
        if not self.placements[index].stop:
            self.change(index, stop=reason)

    def fetch(self, host: Host, index: int, seen: requests.Seen) -> None:
        if seen.status and seen.status.state != "queued":
            name = self.folder.run_name(index)
            fetching.copy_run(host, seen.status, RunDir(self.folder.fetched / name), weights=False)

    def settle(self, index: int, seen: requests.Seen) -> None:
        """Take note of a run that has ended. Its results have been fetched."""
        placement = self.placements[index]
        if seen.status:
            self.change(index, state=seen.status.state, launch=seen.launch, unconfirmed=None, stop=None)
        elif seen.was_made:
            self.folder.say(f"{self.folder.run_name(index)} was removed on {placement.host} before it was fetched.")
            self.change(index, state="failed", launch=None, unconfirmed=None, stop=None)
        else:
            self.put(index, None)


def has_ended(seen: requests.Seen) -> bool:
    return seen.status is None or seen.status.has_ended


def runs_on_hosts(folder: SweepDir, only_live: bool) -> dict[str, survey.Remote]:
    """By their names in the sweep."""
    placements = sorted(HostRuns(folder).load().placements.items())
    return {
        folder.run_name(index): survey.Remote(Host(one.host), one.run)
        for index, one in placements
        if one.run and (one.state == "live" or not only_live)
    }


def with_live_runs(folder: SweepDir, fetched: list[RunStatus], tell: survey.Tell) -> list[RunStatus]:
    """The copy of a live run is out of date, so its host is asked."""
    live = runs_on_hosts(folder, only_live=True)
    wanted = set(map(str, live.values()))
    asked = [status for remote, status in survey.all_statuses(tell) if str(remote) in wanted] if live else []
    hosts = {name: remote.host.name for name, remote in runs_on_hosts(folder, only_live=False).items()}
    return [replace(one, host=hosts.get(one.name, one.host)) for one in fetched if one.name not in live] + asked


def _variables_of(sweep: Sweep) -> dict[str, str]:
    return named_variables(name for job in sweep.jobs for name in job.send_environ)


def _pack(folder: SweepDir, tell: Callable[[str], object]) -> sending.Parcel:
    if folder.is_running() or folder.runs():
        raise UserError(f"{folder.name} began on this machine, and stays here. Give --hosts with a new --name.")
    sweep, into = folder.read(), folder.path / "parcel"
    shutil.rmtree(into, ignore_errors=True)
    return sending.pack(sweep.jobs, sweep.cwd, into, tell)


def check_on_hosts(sweep: Sweep, listed: str, tell: Callable[[str], object]) -> list[str]:
    """The names in `listed`. A sweep waits for a host that is away, so a mistyped name must show now."""
    if not (names := list(dict.fromkeys(filter(None, (name.strip() for name in listed.split(",")))))):
        raise UserError("--hosts takes the names of machines, such as --hosts lab1,lab2.")
    if sweep.search:
        require_optuna()
    _variables_of(sweep)

    def problem_of(host: Host) -> UserError | None:
        try:
            host.ask(requests.Describe(), requests.Description)
        except UserError as error:
            return error
        return None

    problems = [*filter(None, survey.on_each([Host(name) for name in names], problem_of))]
    if len(problems) == len(names):
        raise RunError("\n".join(map(str, problems)))
    for problem in problems:
        tell(f"{problem} It gets runs once it answers.")
    return names


def ensure_driver(folder: SweepDir) -> None:
    """It has its own session, so it outlives the terminal."""
    runs = HostRuns(folder)
    with locked(runs.lock):
        if (attempt := folder.attempt.read()) is None or is_alive(runs.driver.read()):
            return
        # The mark keeps a run that starts a sweep from taking the driver for one of its own programs.
        environ = plan.caller_environ() | {"RLAUNCH_HOME": str(home.home()), KEEPER_MARK: ""}
        with folder.log.open("ab") as log:
            driver = subprocess.Popen(
                own_module_argv("rlaunch.remote.sweep_driver", folder.name, attempt.id), env=environ, cwd="/",
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
        runs.driver.write(Identity.of(driver.pid))


def _end_driver(runs: HostRuns) -> None:
    """It may be ended at any moment, since it records each step before it takes it."""
    if driver := runs.driver.read():
        process_tree.terminate([driver], grace=5)


def begin(folder: SweepDir, hosts: list[str] | None, parallel: int | None, tell: Callable[[str], object]) -> None:
    """Start the sweep or go on with it, on `hosts` or else on those that it had."""
    runs, sweep = HostRuns(folder), folder.read()
    variables = _variables_of(sweep)
    with locked(runs.lock):
        before = runs.spread() if runs.record.exists() else None
        parcel = before.parcel if before else _pack(folder, tell)
        spread = Spread(hosts=hosts or (before.hosts if before else []), parcel=parcel)
        _end_driver(runs)  # a new one has this shell's ssh agent
        runs.record.write(spread)
        for name in spread.hosts:
            Host(name).expect_runs(variables)
        for index, placement in list(runs.load().placements.items()):
            if placement.state == "live" and placement.host not in host_names():
                tell(f"{folder.run_name(index)} is made anew, since {placement.host} has been forgotten.")
                runs.put(index, None)
        if (earlier := folder.attempt.read()) is None:
            folder.log.write_text("")
        attempt = Attempt(
            id=secrets.token_hex(8), host=f"hosts {', '.join(spread.hosts)}", mode=sweep_control.stored_mode(folder),
            parallel=parallel or (earlier.parallel if earlier else None), environ=plan.caller_environ(), python="",
            retry=earlier.retry if earlier else unfinished(folder, runs),
        )  # fmt: skip
        folder.attempt.write(attempt)
    ensure_driver(folder)


def stop(folder: SweepDir) -> None:
    runs = HostRuns(folder)

    def stop_on(host: Host) -> str | None:
        live = by_host[host.name]
        try:
            tickets = [placement.ticket for placement in live.values()]
            seen = host.ask(requests.StopJobs(tickets), requests.Watched, STOP_SECONDS).runs
            for index, placement in live.items():
                if has_ended(seen[placement.ticket]):
                    runs.fetch(host, index, seen[placement.ticket])
                    runs.settle(index, seen[placement.ticket])
        except UserError as error:
            return f"{error} Its runs of {folder.name} may be going on, so stop the sweep again later."
        return None

    with locked(runs.lock):
        _end_driver(runs)
        attempt = sweep_control.take_attempt(folder)
        by_host = {name: runs.live_on(name) for name in {one.host for one in runs.load().placements.values()}}
        problems = survey.on_each([Host(name) for name, live in sorted(by_host.items()) if live], stop_on)
    sweep_control.announce_end(folder, attempt)
    if any(problems):
        raise RunError("\n".join(filter(None, problems)))
