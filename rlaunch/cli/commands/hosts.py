"""`rlaunch hosts`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.hosts import complete_host
from rlaunch.common.errors import UserError, suggest
from rlaunch.targets.hosts import Host, host_names


def hosts(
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
