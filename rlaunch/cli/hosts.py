"""What commands know of runs on other machines."""

import os
from dataclasses import dataclass
from typing import Annotated

import typer
from msgspec.structs import replace

from rlaunch.cli import output
from rlaunch.common.errors import UserError
from rlaunch.queue import sweep
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, is_elsewhere
from rlaunch.targets import hosts, transfer
from rlaunch.targets.hosts import Host, Remote

# True while this process answers another machine, which asks about this machine alone.
is_serving = False


def complete_host(incomplete: str) -> list[str]:
    return [name for name in hosts.host_names() if name.startswith(incomplete)]


@dataclass(frozen=True)
class HostFlags:
    host: Annotated[
        str | None,
        typer.Option(metavar="NAME", autocompletion=complete_host, help="Do it on that machine, through `ssh NAME`."),
    ] = None
    host_python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The interpreter on the host that has rlaunch. It is remembered.")
    ] = None

    def named(self) -> Host | None:
        if self.host is None and self.host_python is not None:
            raise UserError("--host-python names an interpreter on another machine. Add --host NAME, or use --python.")
        return None if self.host is None else Host(self.host, self.host_python)


def is_local(name: str) -> bool:
    is_path = "/" in name or os.path.exists(os.path.join(name, "run.json"))
    return bool(is_path or home.listed_run(name) or sweep.existing(name))


def locate(name: str) -> Remote | None:
    """None unless it means a run or sweep on a host. One on this machine wins the plain name."""
    if not is_local(name):
        return hosts.find(name, output.note)
    for remote in (Remote(Host(host), name) for host in hosts.hosts_by_name().get(name, [])):
        seen, run = remote.host.last_seen().get(name), home.listed_run(name)
        if not (run and seen and hosts.is_listed_here(seen)):
            output.note(f"This is the {name} on this machine. The one on {remote.host.name} is {remote}.")
        elif is_elsewhere(run):
            return remote
    return None


def name_on(host: Host, name: str) -> str:
    """HOST:NAME, as that host knows it."""
    other, colon, rest = name.partition(":")
    if colon and "/" not in other and other != host.name:
        raise UserError(f"{name} is on {other}, and --host names {host.name}. Leave --host out.")
    return rest if other == host.name and colon else name


def copies_of(remote: Remote, weights: bool) -> list[str]:
    """The names of its runs' copies, fetched now. While the host does not answer, an earlier copy will do."""
    try:
        return [copy.name for copy in transfer.fetch(remote.host, remote.name, weights)]
    except UserError as error:
        if not home.fetched_run(remote.host.name, remote.name).manifest_file.exists():
            raise
        output.note(f"{error} Using the copy of {remote} that was fetched earlier.")
        return [str(remote)]


def runs_on_hosts(name: str | None, only_live: bool) -> dict[str, Remote]:
    """The runs that the sweep of this name has given to hosts, by their names in the sweep."""
    if not ((folder := sweep.named(name)) and folder.is_on_hosts):
        return {}
    return {
        folder.run_name(index): Remote(Host(one.target), one.run)
        for index, one in folder.placements().items()
        if one.run and (one.state == "live" or not only_live)
    }


def with_remote(statuses: list[RunStatus], sweep_name: str | None) -> list[RunStatus]:
    """Adds the runs that this home has started on other machines, or those that are live in one sweep."""
    if is_serving:
        return statuses
    if sweep_name is None:
        return statuses + [status for _, status in hosts.all_statuses(output.note)]
    live, every = runs_on_hosts(sweep_name, only_live=True), runs_on_hosts(sweep_name, only_live=False)
    wanted = set(map(str, live.values()))  # the copy of a live run is out of date, so its host is asked
    asked = [status for remote, status in hosts.all_statuses(output.note) if str(remote) in wanted] if live else []
    ended = (status for status in statuses if status.name not in live)
    return [replace(one, host=every[one.name].host.name) if one.name in every else one for one in ended] + asked
