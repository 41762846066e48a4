"""`rlaunch top`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options, subject
from rlaunch.cli.commands.attach import attach_to
from rlaunch.runs import home


def top(
    run: options.Run = None,
    once: Annotated[bool, typer.Option("--once", help="Print one picture and exit, as when piped.")] = False,
) -> None:
    """Show a live dashboard of a run, a sweep, or all runs.

    \b
    Examples:
      rlaunch top
      rlaunch top pong-feudal
    """
    from rlaunch.cli.views.dashboard import Dashboard

    dashboard = Dashboard(home.all_runs if run is None else subject.find(run).runs)
    if once or not (sys.stdin.isatty() and sys.stdout.isatty()):
        dashboard.print_once()
    elif chosen := dashboard.run_until_quit():
        attach_to(chosen, None)
