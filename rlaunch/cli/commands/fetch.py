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
    from rlaunch.remote import fetching, survey
    from rlaunch.remote.hosts import Host

    host = None if where.host is None else Host(where.host, where.host_python)
    wanted, copies, problems = list[survey.Remote](), [], list[str]()
    for name in runs or []:
        if (remote := survey.Remote(host, name_on(host, name)) if host else survey.find(name, output.note)) is None:
            raise UserError(f"No host is known to have a run named '{name}'. Name it with its host: HOST:{name}.")
        wanted.append(remote)
    for one in [] if runs else [host] if host else survey.hosts_with_runs(problems.append):
        try:
            wanted += [survey.Remote(one, s.name) for s in survey.refresh(one).values() if s.state != "queued"]
        except UserError as error:
            problems.append(str(error))
    for remote in wanted:
        try:
            copies += fetching.fetch(remote.host, remote.name, weights)
        except UserError as error:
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
