"""Which machine a command means, and calling it there.

Every command gains `--host`. One whose RUN argument names a run on a host goes there without it.
Every command passes through here, so other commands' modules, which load numpy and libtmux, are imported late.
"""

import inspect
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
import typer
from msgspec import Struct
from msgspec.structs import replace
from typer.models import ArgumentInfo

from rlaunch.cli import options, output, subject
from rlaunch.cli.hosts import HostFlags, copies_of, is_local, locate, name_on, runs_on_hosts
from rlaunch.cli.views.status import headline, run_view
from rlaunch.common.errors import RunError, UserError, some
from rlaunch.config import document, load
from rlaunch.config.binding import Binder, fold
from rlaunch.config.command import command_profile
from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check
from rlaunch.queue import sweep
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, is_live
from rlaunch.targets import hosts, requests, transfer
from rlaunch.targets.hosts import Host, Remote
from rlaunch.targets.ssh import UnreachableError

STOP_SECONDS = 24 * 3600  # a save is not cut off
DOCTOR_SECONDS = 600
RECONNECT_SECONDS = 5
# These always work on this machine, and give `--host` no meaning or their own.
_ABOUT_HOSTS = ("fetch", "hosts")
# What these make is wanted on this machine, so they work on fetched copies. The value is whether they need weights.
_ON_COPIES = {"compare": False, "watch": True, "export": True}
_START_RUNS = ("up", "run", "train", "sweep", "resume", "rerun")
_CHANGE_RUNS = ("down", "clean", "scale", "label", "restart", "stop")
_SAY_WHAT_TO_SEND = ("send_environ", "environ", "cwd", "env.wrappers")
_NEED_NO_NAME = ("attach", "logs", "down", "wait", "scale")

Command = Callable[..., None]


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


@dataclass
class Invocation:
    """A command with the arguments that Typer has parsed."""

    name: str
    command: Command
    arguments: dict[str, Any]

    def here(self, **changes: Any) -> None:
        self.command(**self.arguments | changes)

    def values(self) -> Iterator[tuple[inspect.Parameter, Any]]:
        """One for each argument and flag, also those in a group."""
        for parameter in inspect.signature(self.command).parameters.values():
            value = self.arguments[parameter.name]
            if is_dataclass(parameter.annotation):
                inner = inspect.signature(parameter.annotation).parameters  # type: ignore[arg-type]
                yield from ((inner[field.name], getattr(value, field.name)) for field in fields(value))
            else:
                yield parameter, value

    def get(self, name: str) -> Any:
        return next((value for parameter, value in self.values() if parameter.name == name), None)

    def run_parameters(self, only_positional: bool = True) -> list[str]:
        """Those that the help shows as RUN."""
        return [
            parameter.name
            for parameter, _ in self.values()
            for info in getattr(parameter.annotation, "__metadata__", ())
            if "RUN" in (info.metavar or "") and (isinstance(info, ArgumentInfo) or not only_positional)
        ]

    def run_names(self) -> list[str]:
        return [name for key in self.run_parameters() for name in _listed(self.get(key))]

    def call_on(self, host: Host) -> requests.Call:
        """Defaults are left out, so that a host's rlaunch need only know the flags that were given."""
        given = {parameter.name: value for parameter, value in self.values() if value != parameter.default}
        for key in given.keys() & self.run_parameters(only_positional=False):
            names = [name_on(host, name) for name in _listed(given[key])]
            given[key] = names[0] if isinstance(given[key], str) else names
        # A call that starts a run is stored on the host. Any other shows in its `ps`, and needs no command line.
        typed = sys.argv[1:] if self.name in _START_RUNS else ["--json"] * given.get("as_json", False)
        return requests.Call(self.name, given, typed, outlives_link=self.name in _CHANGE_RUNS)


def on_any_host(name: str, command: Command) -> Command:
    """`command` with `--host`."""
    if name in _ABOUT_HOSTS:
        return command

    def routed(where: HostFlags, **arguments: Any) -> None:
        invocation = Invocation(name, command, arguments)
        _carry_out(invocation, host) if (host := where.named()) else _route(invocation)

    own = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(command).parameters.values()]
    added = inspect.Parameter("where", inspect.Parameter.KEYWORD_ONLY, annotation=HostFlags)
    routed.__doc__ = command.__doc__
    routed.__signature__ = inspect.Signature([*own, added])  # type: ignore[attr-defined]
    return routed


# Without --host


def _route(invocation: Invocation) -> None:
    name, names = invocation.name, invocation.run_names()
    if not home.hosts_folder().is_dir() and not any(":" in one for one in [*names, *_listed(invocation.get("words"))]):
        invocation.here()
        return
    _refuse_what_needs_a_host(invocation)
    if name == "sweep":
        _route_sweep(invocation)
    elif not names:
        _route_nameless(invocation)
    elif not any((remotes := {one: _locate_for(invocation, one) for one in names}).values()):
        if name in ("logs", "attach", "top", "label") and (live := list(runs_on_hosts(names[0], True).values())):
            output.note(f"Its live runs are on their hosts: {some([*map(str, live)])}. Try: rlaunch {name} {live[0]}")
        invocation.here()
    elif name not in _ON_COPIES and len({remote and remote.host.name for remote in remotes.values()}) == 1:
        _carry_out(invocation, next(filter(None, remotes.values())).host)
    elif name in _ON_COPIES or name == "diff":
        weights, changes = _ON_COPIES.get(name, False), {}
        copies = {one: copies_of(remote, weights) if remote else [one] for one, remote in remotes.items()}
        for key in invocation.run_parameters():
            local = [copy for one in _listed(invocation.get(key)) for copy in copies[one]]
            changes[key] = local[0] if isinstance(invocation.get(key), str) else local
        invocation.here(**changes)
    else:
        raise UserError(f"These runs are on different machines. Give `rlaunch {name}` those of one at a time.")


def _refuse_what_needs_a_host(invocation: Invocation) -> None:
    for flag in ("after", "first") if invocation.name != "diff" else ():
        if (name := invocation.get(flag)) and not is_local(name) and (remote := locate(name)):
            raise UserError(f"--{flag}: {name} is on {remote.host.name}. Add --host {remote.host.name}.")
    for name in invocation.run_names() if invocation.name == "rerun" else ():
        if runs_on_hosts(name, only_live=False):
            raise UserError(
                f"The runs of {name} are on its hosts. `rlaunch sweep {name}` retries those that failed. "
                "For today's code, name runs, or sweep under a new --name."
            )


def _locate_for(invocation: Invocation, name: str) -> Remote | None:
    """Some commands take another kind of name in a run's place, and for those no host is asked."""
    if invocation.name == "doctor" and (name in load.available() or name.endswith((".yaml", ".yml", ".json"))):
        return None
    if "process" in invocation.arguments and ":" not in name and name not in hosts.hosts_by_name():
        with suppress(UserError):  # it may be a process of the only local run
            subject.find_with_process(name, invocation.arguments["process"])
            return None
    return locate(name)


def _route_sweep(invocation: Invocation) -> None:
    from rlaunch.cli.commands.sweep import is_command

    word, *more = invocation.arguments["words"] or [""]
    may_be_there = ":" in word or (word in hosts.hosts_by_name() and word not in load.available())
    if may_be_there and not more and not is_command([word]) and (remote := locate(word)):
        invocation.arguments["words"] = [remote.name]
        _carry_out(invocation, remote.host)
    invocation.here()


def _route_nameless(invocation: Invocation) -> None:
    if invocation.name == "compare":
        invocation.here(runs=_all_to_compare())
    elif invocation.name == "down" and invocation.get("every"):
        try:
            invocation.here()
        finally:
            _stop_all_on_hosts(0 if invocation.get("force") else invocation.get("timeout"))
    elif invocation.name in _NEED_NO_NAME and (remote := _only_remote_run()):
        invocation.arguments["run"] = remote.name
        _carry_out(invocation, remote.host)
    else:
        invocation.here()


def _all_to_compare() -> list[str]:
    """This machine's runs and those that have been fetched, each once."""
    sweeps = [folder for folder in sweep.all_sweeps() if folder.is_on_hosts]
    counted = [run for folder in sweeps for run in folder.runs()]
    names: dict[object, str | None] = {}
    for run in (*counted, *home.all_runs(), *home.fetched_runs()):
        first = manifest.launches[0] if (manifest := run.manifest_file.read()) else None
        key = (first.host, first.dir, first.time) if first else run.path
        names.setdefault(key, None if run in counted else run.name)
    return [*filter(None, names.values()), *(folder.name for folder in sweeps)]


def _only_remote_run() -> Remote | None:
    """What a command means with no name, when nothing on this machine is live."""
    local = home.all_runs()
    if any(map(is_live, local)) or sweep.live_sweeps():
        return None
    listed = hosts.all_statuses(output.note)
    fitting = [pair for pair in listed if not pair[1].has_ended] or ([] if local else listed)
    if len(fitting) > 1:
        raise UserError(f"Several runs fit. Name one: {some([status.name for _, status in fitting])}.")
    return fitting[0][0] if fitting else None


def _stop_all_on_hosts(timeout: float | None) -> None:
    def stop_on(host: Host) -> list[RunStatus] | str:
        try:
            stopped = host.ask(requests.StopAll(list(host.record().runs), timeout), list[RunStatus], STOP_SECONDS)
        except UserError as error:
            return f"{error} Its runs may be going on."
        host.remember(stopped)
        return [host.seen_from_here(status) for status in stopped]

    answers = hosts.on_each(hosts.hosts_with_runs(output.note), stop_on)
    stopped = [status for answer in answers if isinstance(answer, list) for status in answer]
    for status in stopped:
        output.console().print(headline(status), soft_wrap=True)
    problems = [answer for answer in answers if isinstance(answer, str)]
    if killed := [status.name for status in stopped if status.killed]:
        problems.append(f"Processes of {some(killed)} were killed, so their latest work may not be saved.")
    if problems:
        raise RunError("\n".join(problems))


# On a host


def _carry_out(invocation: Invocation, host: Host) -> NoReturn:
    name, call = invocation.name, invocation.call_on(host)
    if name in _START_RUNS:
        raise typer.Exit(_start(invocation, host, call))
    if name == "doctor":
        _doctor(invocation, host, call)
    is_remembered = call.arguments.get("run") in host.record().runs
    if name == "status" and is_remembered and not invocation.arguments["filters"]:
        _show_status(host, call.arguments["run"], invocation.get("as_json"))
    if name == "wait" and is_remembered:
        _wait(host, call)
    if name == "restart" and is_remembered:
        _mention_edits(host, call.arguments["run"])
    status = host.carry_out(call, with_input=name == "clean")
    if name in _CHANGE_RUNS and host.record().runs:
        with suppress(UserError):
            host.refresh()
    raise typer.Exit(status)


def _show_status(host: Host, name: str, as_json: bool) -> None:
    """Also while the host is away. It returns if the host no longer has the run."""
    if status := host.statuses(output.note).get(name):
        status = host.seen_from_here(status)
        output.print_json(status) if as_json else output.console().print(run_view(status))
        raise typer.Exit


def _mention_edits(host: Host, name: str) -> None:
    """They are not sent, since other runs may share the run's folder there, and the user may have edited that."""
    with suppress(UserError):
        parcels = host.ask(requests.InputsOf([name]), requests.Inputs).parcels
        if parcels and transfer.source_of(parcels).is_edited():
            output.note(
                f"Your edits on this machine do not reach {name}, which restarts with its code on {host.name}. "
                f"To run them: rlaunch rerun {Remote(host, name)} --latest-code"
            )


def _wait(host: Host, call: requests.Call) -> NoReturn:
    """It outlasts a link that drops, as the run does."""
    timeout, began, has_told = call.arguments.get("timeout"), time.monotonic(), False
    while True:
        try:
            raise typer.Exit(host.carry_out(call))
        except UnreachableError as error:
            if not has_told:
                output.note(f"{error} Still waiting.")
            has_told = True
        time.sleep(RECONNECT_SECONDS)
        if timeout is not None:
            if (left := timeout - (time.monotonic() - began)) <= 0:
                raise UnreachableError(host.name, f"it gave no answer within {timeout:g} s")
            call.arguments["timeout"] = left


class Work(NamedTuple):
    """What a command would run. `file` is the profile's, which the command's `parameter` names."""

    profiles: list[Profile]
    file: Path | None = None
    parameter: str = ""
    cwd: str = "."


def _sweep_work(arguments: dict[str, Any]) -> Work | None:
    """None where the word names no profile here, and so may name a sweep there."""
    from rlaunch.cli.commands.sweep import is_command, wanted_sweep

    words, file = arguments["words"] or [], None
    if not is_command(words):
        try:
            file = load.locate(words[0])
        except UserError:
            if home.is_valid_name(words[0]):
                return None
            raise
    changes = arguments["flags"].overrides(env_id=arguments["env_id"], seed=arguments["seed"])
    wanted = wanted_sweep(words, changes, arguments["space"], arguments["metric"], None)
    return Work(wanted.samples(), file, "words")


def _work_of(name: str, arguments: dict[str, Any]) -> Work | None:
    """Bad input is refused here, before anything is sent. None for work that the host has already."""
    from rlaunch.cli.commands.up import refuse_a_script

    if name == "up":
        refuse_a_script(arguments["profile"])
        file = load.locate(arguments["profile"])
        return Work([load.load_outline(file, arguments["new"].overrides(arguments["flags"]))], file, "profile")
    if name == "run":
        changes = arguments["new"].overrides(arguments["flags"])
        return Work([command_profile(arguments["command"] or [], changes, arguments["metric"])])
    if name == "train":  # the host chooses the settings, so only those matter here that say what to send
        changes = load.flag_overrides({"ENV": ("env.id", arguments["env"])})
        changes += [one for one in arguments["flags"].overrides() if fold(one.key).startswith(_SAY_WHAT_TO_SEND)]
        return Work([load.bind_profile([document.from_value({}, "ENV")], changes)])
    return _sweep_work(arguments) if name == "sweep" else None


def _variables_to_continue(host: Host, named: list[str], settings: list[str] | None) -> list[str]:
    if given := [change.node for change in options.overrides(settings) if fold(change.key) == "send_environ"]:
        return list(Binder().bind(tuple[str, ...], given, ("send_environ",)))
    # The list comes from the host, so it gets only what a profile on this machine has sent it before.
    if others := [variable for variable in named if variable not in host.record().variables]:
        output.note(f"{', '.join(others)} will not be sent. To send it: --set 'send_environ=[{', '.join(named)}]'")
    return [variable for variable in named if variable not in others]


def _send(host: Host, call: requests.Call, work: Work | None) -> requests.StoredCall:
    if work is None:
        prepared = host.ask(requests.Prepare(call=call), requests.Prepared)
    else:
        with tempfile.TemporaryDirectory() as folder:
            parcel = transfer.pack(work.profiles, work.cwd, Path(folder), output.note)
            prepared = transfer.deliver(host, parcel, call, work.parameter, work.file)
    assert prepared.call
    return prepared.call


def _announce_new_runs(host: Host, before: set[str], also: list[str]) -> None:
    new = [status for name, status in host.refresh(*also).items() if name not in before or name in also]
    if len(new) == 1:
        status = host.seen_from_here(new[0])
        if status.name != new[0].name:
            output.note(f"Another run has that name too, so on this machine call it {status.name}.")
        if status.tunnel:
            output.note(f"TensorBoard is on {host.name}. Reach it through: {status.tunnel}")


def _start(invocation: Invocation, host: Host, call: requests.Call) -> int:
    """The commands that take code, a profile or variables along."""
    name, given = invocation.name, call.arguments
    if given.get("hosts"):
        raise UserError("--host runs a whole sweep on one machine, and --hosts spreads it. Choose one.")
    stays = given.get("mode", "").lower() == "child"
    continued = [one for key in (*invocation.run_parameters(), "words") for one in _listed(given.get(key))]
    if work := _work_of(name, invocation.arguments):
        variables = [variable for profile in work.profiles for variable in profile.send_environ]
    elif given.get("stop"):
        variables = []
    else:
        filters = msgspec.to_builtins(invocation.arguments.get("filters") or {})
        inputs = host.ask(requests.InputsOf(continued, filters), requests.Inputs)
        # With no name, they are those of all runs there, and `resume` will choose one.
        named = [variable for variable in inputs.variables if continued or filters or variable in os.environ]
        variables = _variables_to_continue(host, named, given.get("settings"))
        if given.get("latest_code") and inputs.parcels:
            source = transfer.source_of(inputs.parcels)
            work = Work(source.profiles, cwd=source.cwd)
    call.environ, call.outlives_link = hosts.named_variables(variables), name != "sweep" and not stays
    stored, before = _send(host, call, work), set(host.record().runs)
    if given.get("dry_run") or given.get("print_profile"):
        return host.carry_out(stored)
    host.expect_runs(variables)
    status = host.carry_out(stored, with_input=stays)
    with suppress(UserError):  # the next `status` finds them
        _announce_new_runs(host, before, continued if name == "resume" else [])
    return status


class Findings(Struct):
    """What `doctor --json` prints."""

    subject: str = ""
    checks: list[Check] = []
    error: str | None = None


def _fix_from_here(host: Host, fix: str) -> str:
    if fix.startswith("rlaunch "):
        return re.sub(r"^(rlaunch \S+)", lambda match: f"{match[1]} --host {host.name}", fix)
    command, mark, remark = fix.partition("  # ")
    return f"ssh -t {host.name} {shlex.quote(command)}{mark}{remark}"


def _doctor_work(host: Host, given: dict[str, Any]) -> Work | None:
    target, changes = given.get("target"), options.overrides(given.get("settings"), env_id=given.get("env_id"))
    try:
        file = load.locate(target) if target else None
    except UserError:
        return None
    if file is None or transfer.is_shipped(file) or (target in host.record().runs and not changes):
        return None
    return Work([load.load_outline(file, changes)], file, "target")


def _doctor(invocation: Invocation, host: Host, call: requests.Call) -> NoReturn:
    """The way to the host, and then what its own `doctor` finds."""
    from rlaunch.cli.commands.doctor import report
    from rlaunch.doctor.cluster import host_checks

    examined = host.name
    with output.console(stderr=True).status("Checking"):
        checks = list(host_checks(host))
        if all(check.status != "fail" for check in checks):
            call.arguments["as_json"], call.typed = True, ["--json"]
            printed = host.output_of(_send(host, call, _doctor_work(host, call.arguments)), DOCTOR_SECONDS)
            try:
                found = requests.decode(printed[printed.index(b"{\n") :], Findings)
            except ValueError:
                raise RunError(f"`rlaunch doctor` failed on {host.name}. Run it there to see why.") from None
            if found.error:
                raise UserError(f"On {host.name}: {found.error}")
            examined = f"{found.subject} on {host.name}"
            checks += [replace(check, fix=check.fix and _fix_from_here(host, check.fix)) for check in found.checks]
    report(examined, checks, invocation.get("as_json"), invocation.get("verbose"))
