"""`rlaunch fetch`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.hosts import HostFlags, name_on, runs_on_hosts
from rlaunch.common.errors import RunError, UserError
from rlaunch.targets import hosts, transfer
from rlaunch.targets.ssh import UnreachableError


def fetch(
    where: HostFlags,
    runs: options.Runs = None,
    weights: Annotated[bool, typer.Option("--weights", help="Also fetch checkpoints, clips and traces.")] = False,
    as_json: options.Json = False,
) -> None:
    """Copy the results of runs or sweeps from other machines. With no name, of all remembered runs.

    \b
    Examples:
      rlaunch fetch && rlaunch compare
      rlaunch fetch lab2:pong-a3c --weights
    """
    host = where.named()
    wanted, copies, problems = list[hosts.Remote](), [], list[str]()
    for name in runs or []:
        if host:
            wanted.append(hosts.Remote(host, name_on(host, name)))
        elif placed := runs_on_hosts(name, only_live=False):
            wanted += placed.values()
        elif remote := hosts.find(name, output.note):
            wanted.append(remote)
        else:
            raise UserError(f"No host is known to have a run named '{name}'. Name it with its host: HOST:{name}.")
    for one in [] if runs else [host] if host else hosts.hosts_with_runs(problems.append):
        try:
            wanted += [hosts.Remote(one, s.name) for s in one.refresh().values() if s.state != "queued"]
        except UserError as error:
            problems.append(str(error))
    silent = set[str]()  # each further try would take as long to fail
    for remote in wanted:
        try:
            copies += [] if remote.host.name in silent else transfer.fetch(remote.host, remote.name, weights)
        except UserError as error:
            if isinstance(error, UnreachableError):
                silent.add(remote.host.name)
            if len(wanted) == 1 and not problems:
                raise
            problems.append(str(error))
    if not as_json:
        for copy in copies:
            print(f"{copy.name}  {copy.path}")
    if problems:
        raise RunError("\n".join(dict.fromkeys(problems)))
    if as_json:
        output.print_json([{"name": copy.name, "dir": str(copy.path)} for copy in copies])
    elif not copies:
        print("There is no run to fetch. Start one with `rlaunch up PROFILE --host NAME`.")
