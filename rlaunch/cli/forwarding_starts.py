"""The commands that take code, a profile or variables to a host: `up`, `run`, `sweep`, `resume` and `doctor`."""

import os
import re
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.cli import options, output
from rlaunch.cli.commands import sweep as sweep_command
from rlaunch.cli.commands.doctor import report
from rlaunch.cli.commands.up import refuse_a_script
from rlaunch.common.errors import RunError, UserError
from rlaunch.config import load
from rlaunch.config.binding import Binder, fold
from rlaunch.config.command import command_profile
from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check
from rlaunch.remote import requests, sending, survey
from rlaunch.remote.checks import host_checks
from rlaunch.remote.hosts import Host, named_variables
from rlaunch.runs import home

DOCTOR_SECONDS = 600


class Work(NamedTuple):
    """What a command would run. `file` is the profile's, which the command's `parameter` names."""

    profiles: list[Profile]
    file: Path | None = None
    parameter: str = ""


def _sweep_work(arguments: dict[str, Any]) -> Work | None:
    """None where the word names no profile here, and so may name a sweep there."""
    words, file = arguments["words"] or [], None
    if not sweep_command.is_command(words):
        try:
            file = load.locate(words[0])
        except UserError:
            if home.is_valid_name(words[0]):
                return None
            raise
    changes = arguments["flags"].overrides(env_id=arguments["env_id"], seed=arguments["seed"])
    wanted = sweep_command.wanted_sweep(words, changes, arguments["space"], arguments["metric"], None)
    return Work(wanted.jobs, file, "words")


def _work_of(name: str, arguments: dict[str, Any]) -> Work | None:
    """Bad input is refused here, before anything is sent. None for work that the host has already."""
    if name == "up":
        refuse_a_script(arguments["profile"])
        file = load.locate(arguments["profile"])
        return Work([load.load_profile(file, arguments["new"].overrides(arguments["flags"]))], file, "profile")
    if name == "run":
        changes = arguments["new"].overrides(arguments["flags"])
        return Work([command_profile(arguments["command"] or [], changes, arguments["metric"])])
    return _sweep_work(arguments) if name == "sweep" else None


def _variables_to_continue(host: Host, name: str | None, flags: options.RunFlags) -> list[str]:
    if given := [change.node for change in flags.overrides() if fold(change.key) == "send_environ"]:
        return list(Binder().bind(tuple[str, ...], given, ("send_environ",)))
    named = host.ask(requests.VariablesOf(name), list[str])
    # The list comes from the host, so it gets only what a profile on this machine has sent it before.
    if others := [variable for variable in named if variable not in host.file.read().variables]:
        output.note(f"{', '.join(others)} will not be sent. To send it: --set 'send_environ=[{', '.join(named)}]'")
    return [variable for variable in named if variable not in others]


def _send(host: Host, command: requests.Command, work: Work | None) -> requests.StoredCommand:
    if work is None:
        prepared = host.ask(requests.Prepare(command=command), requests.Prepared)
    else:
        with tempfile.TemporaryDirectory() as folder:
            parcel = sending.pack(work.profiles, os.getcwd(), Path(folder), output.note)
            if work.parameter == "words" and work.file:
                command.values["words"] = [str(work.file)]
            prepared = sending.deliver(host, parcel, command, work.parameter, work.file)
    assert prepared.command
    return prepared.command


def _announce_new_runs(host: Host, before: set[str], *also: str) -> None:
    new = [status for name, status in survey.refresh(host, *also).items() if name not in before or name in also]
    if len(new) == 1:
        status = survey.seen_from_here(host, new[0])
        if status.name != new[0].name:
            output.note(f"Another run has that name too, so on this machine call it {status.name}.")
        if status.tunnel:
            output.note(f"TensorBoard is on {host.name}. Reach it through: {status.tunnel}")


def start(host: Host, command: requests.Command, arguments: dict[str, Any]) -> int:
    name, new = command.argv[0], arguments.get("new")
    if arguments.get("hosts"):
        raise UserError("--host runs a whole sweep on one machine, and --hosts spreads it. Choose one.")
    mode, is_dry = (new.mode, new.dry_run) if new else (arguments["mode"], arguments.get("dry_run"))
    stays = (mode or "").lower() == "child"
    continued = arguments["words"][0] if arguments.get("words") else arguments.get("run")
    if work := _work_of(name, arguments):
        variables = [variable for profile in work.profiles for variable in profile.send_environ]
    else:
        variables = [] if arguments.get("stop") else _variables_to_continue(host, continued, arguments["flags"])
    command.environ, command.outlives_link = named_variables(variables), name != "sweep" and not stays
    stored, before = _send(host, command, work), set(host.file.read().runs)
    if is_dry:
        return host.carry_out(stored)
    host.expect_runs(variables)
    status = host.carry_out(stored, with_input=stays)
    with suppress(UserError):  # the next `status` finds them
        _announce_new_runs(host, before, *[continued] if name == "resume" and continued else [])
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


def _doctor_work(host: Host, arguments: dict[str, Any]) -> Work | None:
    target, changes = arguments["target"], options.overrides(arguments["settings"], env_id=arguments["env_id"])
    try:
        file = load.locate(target) if target else None
    except UserError:
        return None
    if file is None or sending.is_shipped(file) or (target in host.file.read().runs and not changes):
        return None
    return Work([load.load_profile(file, changes)], file, "target")


def doctor(host: Host, command: requests.Command, arguments: dict[str, Any]) -> NoReturn:
    """The way to the host, and then what its own `doctor` finds."""
    subject = host.name
    with output.console(stderr=True).status("Checking"):
        checks = list(host_checks(host))
        if all(check.status != "fail" for check in checks):
            command.values["as_json"], work = True, _doctor_work(host, arguments)
            printed = host.output_of(_send(host, command, work) if work else command, DOCTOR_SECONDS)
            try:
                found = requests.decode(printed[printed.index(b"{\n") :], Findings)
            except ValueError:
                raise RunError(f"`rlaunch doctor` failed on {host.name}. Run it there to see why.") from None
            if found.error:
                raise UserError(f"On {host.name}: {found.error}")
            subject = f"{found.subject} on {host.name}"
            checks += [replace(check, fix=check.fix and _fix_from_here(host, check.fix)) for check in found.checks]
    report(subject, checks, arguments["as_json"], arguments["verbose"])
