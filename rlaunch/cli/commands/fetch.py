"""`rlaunch fetch`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.hosts import HostFlags
from rlaunch.common.errors import RunError, UserError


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
    from rlaunch.cli.forwarding import name_on
    from rlaunch.queue import sweep
    from rlaunch.remote import fetching, survey
    from rlaunch.remote.hosts import Host
    from rlaunch.remote.ssh import UnreachableError
    from rlaunch.remote.sweep import runs_on_hosts

    host = None if where.host is None else Host(where.host, where.host_python)
    wanted, copies, problems = list[survey.Remote](), [], list[str]()
    for name in runs or []:
        if host:
            wanted.append(survey.Remote(host, name_on(host, name)))
        elif (folder := sweep.named(name)) and folder.is_on_hosts:
            wanted += runs_on_hosts(folder, only_live=False).values()
        elif remote := survey.find(name, output.note):
            wanted.append(remote)
        else:
            raise UserError(f"No host is known to have a run named '{name}'. Name it with its host: HOST:{name}.")
    for one in [] if runs else [host] if host else survey.hosts_with_runs(problems.append):
        try:
            wanted += [survey.Remote(one, s.name) for s in survey.refresh(one).values() if s.state != "queued"]
        except UserError as error:
            problems.append(str(error))
    silent = set[str]()  # each further try would take as long to fail
    for remote in wanted:
        try:
            copies += [] if remote.host.name in silent else fetching.fetch(remote.host, remote.name, weights)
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
