"""`rlaunch top`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options
from rlaunch.runs import home


def top(
    run: options.Run = None,
    once: Annotated[bool, typer.Option("--once", help="Print one picture and exit, as when piped.")] = False,
) -> None:
    """Show a live dashboard of runs and their processes.

    \b
    Examples:
      rlaunch top
      rlaunch top pong-feudal
    """
    from rlaunch.cli.views.dashboard import Dashboard

    dashboard = Dashboard(None if run is None else home.find_run(run))
    if once or not (sys.stdin.isatty() and sys.stdout.isatty()):
        dashboard.print_once()
    else:
        dashboard.run_until_quit()
