"""`--host` on every command. While no host has been used, nothing of `rlaunch.remote` is imported."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlaunch.cli import output
from rlaunch.common.errors import UserError
from rlaunch.runs import home

if TYPE_CHECKING:
    from rlaunch.runs.status import RunStatus

# The first argument with which another machine's rlaunch starts this one.
OVER_SSH = "over-ssh"
# These always work on this machine, and give `--host` no meaning or their own.
_ABOUT_HOSTS = ("fetch", "hosts")
# While a command from another machine is carried out: what replaces some of its arguments.
_received: dict[str, Any] | None = None


def complete_host(incomplete: str) -> list[str]:
    from rlaunch.remote.record import host_names

    return [name for name in host_names() if name.startswith(incomplete)]


@dataclass(frozen=True)
class HostFlags:
    host: Annotated[
        str | None, typer.Option(metavar="NAME", autocompletion=complete_host, help="Do it there, through `ssh NAME`.")
    ] = None
    host_python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The interpreter there that has rlaunch. It is remembered.")
    ] = None


def _has_hosts() -> bool:
    return _received is None and os.path.isdir(home.hosts_folder())


def names_in(arguments: dict[str, Any]) -> list[str]:
    """The arguments that may name a run or a sweep."""
    given = [arguments.get("run"), arguments.get("target"), *(arguments.get("runs") or [])]
    return [name for name in given if name]


def is_local(name: str) -> bool:
    return bool(home.listed_run(name)) or "/" in name or any(map(os.path.exists, _local_records(name)))


def _local_records(name: str) -> list[str]:
    return [os.path.join(name, "run.json"), os.path.join(home.home(), "sweeps", name, "sweep.json")]


def _may_concern_a_host(command: str, arguments: dict[str, Any]) -> bool:
    names = names_in(arguments)
    if not _has_hosts():
        return any(":" in name and not is_local(name) for name in names)
    if not names:
        return command in ("attach", "logs", "down", "wait", "scale", "compare", "sweep")
    from rlaunch.remote.record import hosts_that_have

    return any(not is_local(name) or hosts_that_have(name) for name in names)


def on_any_host(name: str, command: Callable[..., None]) -> Callable[..., None]:
    """`command` with `--host`. It also goes to a host when it names a run that is there."""
    if name in _ABOUT_HOSTS:
        return command

    def call(where: HostFlags, **arguments: Any) -> None:
        if _received is not None:
            command(**arguments | _received)
        elif where.host is not None or _may_concern_a_host(name, arguments):
            from rlaunch.cli.forwarding import Forwarder

            Forwarder(name, command, arguments).route(where)
        elif where.host_python is not None:
            raise UserError("--host-python names an interpreter on another machine. Add --host NAME, or use --python.")
        else:
            if name in ("logs", "attach", "top", "label") and _has_hosts():
                _mention_live_runs(arguments["run"], name)
            command(**arguments)

    own = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(command).parameters.values()]
    added = inspect.Parameter("where", inspect.Parameter.KEYWORD_ONLY, annotation=HostFlags)
    call.__doc__, call.__signature__ = command.__doc__, inspect.Signature([*own, added])  # type: ignore[attr-defined]
    return call


def receive() -> None:
    """Answer another machine's request and exit. If it is a command line, make that this process's own."""
    global _received
    from rlaunch.remote import serving

    if (command := serving.serve(sys.argv[2] if sys.argv[2:] else sys.stdin.read())) is None:
        sys.exit()
    sys.argv[1:], _received = command.argv, command.values
    os.environ.update(command.environ)
    if command.cwd:
        os.chdir(command.cwd)
        os.environ["PWD"] = command.cwd
    if not command.outlives_link:
        serving.hang_up_with_caller()


def with_remote(statuses: list["RunStatus"], sweep: str | None) -> list["RunStatus"]:
    """Adds the runs that this home has started on other machines, or those that are live in one sweep."""
    if not _has_hosts():
        return statuses
    if sweep is None:
        from rlaunch.remote.survey import all_statuses

        return statuses + [status for _, status in all_statuses(output.note)]
    from rlaunch.queue.sweep import SweepDir
    from rlaunch.remote.sweep import with_live_runs

    return with_live_runs(SweepDir(sweep), statuses, output.note)


def _mention_live_runs(name: str | None, command: str) -> None:
    """Of a sweep over several hosts, only the runs that have ended are on this machine."""
    from rlaunch.queue import sweep

    if (folder := sweep.named(name)) and folder.is_on_hosts:
        from rlaunch.remote.sweep import runs_on_hosts

        if live := [str(remote) for remote in runs_on_hosts(folder, only_live=True).values()]:
            output.note(f"Its live runs are on their hosts: {', '.join(live)}. Name one: rlaunch {command} {live[0]}")
