"""Which machine a command means, and carrying it out there."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import typer

from rlaunch.cli import output, subject
from rlaunch.cli.hosts import HostFlags, is_local
from rlaunch.common.errors import RunError, UserError
from rlaunch.remote import fetching, requests, survey
from rlaunch.remote.hosts import Host
from rlaunch.remote.record import hosts_that_have
from rlaunch.remote.ssh import UnreachableError
from rlaunch.remote.survey import Remote
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, is_elsewhere, is_live

STOP_SECONDS = 3600
RECONNECT_SECONDS = 5
# What these make is wanted on this machine: a window, or a file.
_PLAYED_HERE = ("watch", "export")
_CHANGE_RUNS = ("down", "clean", "scale", "label")
_FILTERS = ("labels", "states", "newer_than", "older_than")
_START_RUNS = ("up", "run", "sweep", "resume")


def locate(name: str) -> Remote | None:
    """None unless it means a run or sweep on a host. One on this machine wins the plain name."""
    if not is_local(name):
        return survey.find(name, output.note)
    for remote in (Remote(Host(host), name) for host in hosts_that_have(name)):
        seen, run = survey.last_seen(remote.host).get(name), home.listed_run(name)
        if not (run and seen and survey.is_listed_here(seen)):
            output.note(f"This is the {name} on this machine. The one on {remote.host.name} is {remote}.")
        elif is_elsewhere(run):
            return remote
    return None


def fetch_or_keep(remote: Remote, weights: bool) -> list[str]:
    """The names of its copies. While the host does not answer, an earlier copy will do."""
    try:
        return [copy.name for copy in fetching.fetch(remote.host, remote.name, weights)]
    except UserError as error:
        if not home.fetched_run(remote.host.name, remote.name).manifest_file.exists():
            raise
        output.note(f"{error} Using the copy of {remote} that was fetched earlier.")
        return [str(remote)]


def _all_to_compare() -> list[str]:
    """This machine's runs and those that have been fetched, each once."""
    from rlaunch.queue.sweep import all_sweeps

    sweeps = [folder for folder in all_sweeps() if folder.is_on_hosts]
    counted = [run for folder in sweeps for run in folder.runs()]
    names: dict[object, str | None] = {}
    for run in (*counted, *home.all_runs(), *home.fetched_runs()):
        first = manifest.launches[0] if (manifest := run.manifest_file.read()) else None
        names.setdefault(
            (first.host, first.dir, first.time) if first else run.path, None if run in counted else run.name
        )
    return [*filter(None, names.values()), *(folder.name for folder in sweeps)]


def _only_remote_run() -> Remote | None:
    """What a command means with no name, when nothing on this machine is live."""
    from rlaunch.queue.sweep import live_sweeps

    local = home.all_runs()
    if any(map(is_live, local)) or live_sweeps():
        return None
    listed = survey.all_statuses(output.note)
    fitting = [pair for pair in listed if not pair[1].has_ended] or ([] if local else listed)
    if len(fitting) > 1:
        raise UserError(f"Several runs fit. Name one: {', '.join(status.name for _, status in fitting)}.")
    return fitting[0][0] if fitting else None


def _stop_all_remote() -> None:
    from rlaunch.cli.views.status import headline

    def stop_on(host: Host) -> list[RunStatus] | str:
        try:
            stopped = host.ask(requests.StopAll(list(host.file.read().runs)), list[RunStatus], STOP_SECONDS)
        except UserError as error:
            return f"{error} Its runs may be going on."
        survey.remember(host, stopped)
        return [survey.seen_from_here(host, status) for status in stopped]

    answers = survey.on_each(survey.hosts_with_runs(output.note), stop_on)
    for status in (status for answer in answers if isinstance(answer, list) for status in answer):
        output.console().print(headline(status), soft_wrap=True)
    if problems := [answer for answer in answers if isinstance(answer, str)]:
        raise RunError("\n".join(problems))


def name_on(host: Host, name: str) -> str:
    other, colon, rest = name.partition(":")
    if colon and "/" not in other and other != host.name:
        raise UserError(f"{name} is on {other}, and --host names {host.name}. Leave --host out.")
    return rest if other == host.name and colon else name


class Forwarder:
    def __init__(self, name: str, command: Callable[..., None], arguments: dict[str, Any]) -> None:
        self._name, self._command, self._arguments = name, command, arguments

    def route(self, where: HostFlags) -> None:
        name, arguments = self._name, self._arguments
        if where.host is not None:
            self._on(Host(where.host, where.host_python))
        elif name == "compare":
            self._compare()
        elif name == "down" and arguments["every"] and not arguments["run"]:
            try:
                self._command(**arguments)
            finally:
                _stop_all_remote()
        elif arguments.get("runs"):
            self._on_one_machine(arguments["runs"])
        elif (remote := self._meant()) is None:
            self._command(**arguments)
        elif name in _PLAYED_HERE:
            self._command(**arguments | {"run": fetch_or_keep(remote, weights=True)[0]})
        else:
            key = next(key for key in ("run", "target", "words") if key in arguments)
            arguments[key] = [remote.name] if key == "words" else remote.name
            self._on(remote.host, is_named=True)

    def _meant(self) -> Remote | None:
        from rlaunch.config.load import available

        arguments = self._arguments
        if "words" in arguments:
            word, *more = arguments["words"] or [""]
            is_sweep_there = ":" in word or (hosts_that_have(word) and word not in available())
            return locate(word) if is_sweep_there and not more and "--" not in sys.argv else None
        if "target" in arguments:
            is_profile = arguments["target"] in available() or arguments["target"].endswith((".yaml", ".yml", ".json"))
            return None if is_profile else locate(arguments["target"])
        if (run := arguments["run"]) is None:
            return _only_remote_run()
        if "process" in arguments and not is_local(run) and ":" not in run and not hosts_that_have(run):
            with suppress(UserError):  # it may be a process of the only local run
                subject.find_with_process(run, arguments["process"])
                return None
        return locate(run)

    def _compare(self) -> None:
        names: list[str] = []
        for name in self._arguments["runs"] or []:
            names += fetch_or_keep(remote, weights=False) if (remote := locate(name)) else [name]
        self._command(**self._arguments | {"runs": names or _all_to_compare()})

    def _on_one_machine(self, names: list[str]) -> None:
        remotes = [locate(name) for name in names]
        if len({remote and remote.host.name for remote in remotes}) > 1:
            raise UserError(
                f"These runs are on different machines. Give `rlaunch {self._name}` those of one at a time."
            )
        if remotes[0]:
            self._on(remotes[0].host, is_named=True)
        else:
            self._command(**self._arguments)

    def _on(self, host: Host, is_named: bool = False) -> NoReturn:
        """With `is_named`, the run led to the host, and the command line alone may not say which it is."""
        name, arguments, values = self._name, self._arguments, dict[str, Any]()
        for key in ("run", "target", "source", "runs", *["words"] * is_named):
            if given := arguments.get(key):
                values[key] = name_on(host, given) if isinstance(given, str) else [name_on(host, one) for one in given]
        command = requests.Command(sys.argv[1:], values, outlives_link=name in _CHANGE_RUNS)
        if name in (*_START_RUNS, "doctor"):
            from rlaunch.cli import forwarding_starts

            forward = forwarding_starts.doctor if name == "doctor" else forwarding_starts.start
            raise typer.Exit(forward(host, command, arguments | values))
        is_remembered = values.get("run") in host.file.read().runs
        if name == "status" and is_remembered and not any(arguments[key] for key in _FILTERS):
            self._show_status(host, values["run"])
        if name == "wait" and is_remembered:
            self._wait(host, command)
        status = host.carry_out(command, with_input=name == "clean")
        if name in _CHANGE_RUNS and host.file.read().runs:
            with suppress(UserError):
                survey.refresh(host)
        raise typer.Exit(status)

    def _show_status(self, host: Host, name: str) -> None:
        """Unless the host no longer has the run."""
        from rlaunch.cli.views.status import run_view

        if status := survey.statuses_on(host, output.note).get(name):
            status = survey.seen_from_here(host, status)
            output.print_json(status) if self._arguments["as_json"] else output.console().print(run_view(status))
            raise typer.Exit

    def _wait(self, host: Host, command: requests.Command) -> NoReturn:
        """It outlasts a link that drops, as the run does."""
        timeout, began, has_told = self._arguments["timeout"], time.monotonic(), False
        while True:
            try:
                raise typer.Exit(host.carry_out(command))
            except UnreachableError as error:
                if not has_told:
                    output.note(f"{error} Still waiting.")
                has_told = True
            time.sleep(RECONNECT_SECONDS)
            if timeout is not None:
                if (left := timeout - (time.monotonic() - began)) <= 0:
                    raise UnreachableError(host.name, f"it gave no answer within {timeout:g} s")
                command.values["timeout"] = left
