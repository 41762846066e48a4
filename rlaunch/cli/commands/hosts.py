"""`rlaunch hosts` and `fetch`: other machines, and their results."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.hosts import HostFlags, complete_host, name_on, runs_on_hosts
from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.targets import hosts, transfer
from rlaunch.targets.hosts import Host, host_names
from rlaunch.targets.ssh import UnreachableError


def list_hosts(
    forget: Annotated[
        str | None,
        typer.Option(metavar="NAME", autocompletion=complete_host, help="Ask it no more. Its runs are left alone."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the other machines that this home has used, without asking them.

    \b
    Examples:
      rlaunch hosts
      rlaunch hosts --forget lab2
    """
    if forget is not None:
        if forget not in host_names():
            raise UserError(f"No host named '{forget}' is remembered. {suggest(forget, host_names())}")
        Host(forget).forget()
        output.note(f"Forgot {forget}. Its runs are still there, and what was fetched from it is still here.")
    records = {name: Host(name).record() for name in host_names()}
    if as_json:
        output.print_json([{"name": name, "python": r.python, "runs": list(r.runs)} for name, r in records.items()])
    elif records:
        table = output.table("host", "runs", "python", numeric=("runs",))
        for name, record in records.items():
            table.add_row(name, str(len(record.runs)), record.python or "-")
        output.console().print(table)
    elif forget is None:
        print("No host has been used yet. Check one with `rlaunch doctor --host NAME`.")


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
