"""`rlaunch top`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import listing, options, output, subject
from rlaunch.cli.commands.attach import attach_to
from rlaunch.cli.dashboard import panels

PIPED_COLUMNS = 100


def top(
    run: options.Run = None,
    once: Annotated[bool, typer.Option("--once", help="Print one picture and exit, as when piped.")] = False,
) -> None:
    """Open the dashboard on all runs, a sweep or one run. Press ? in it for the keys.

    \b
    Examples:
      rlaunch top
      rlaunch top pong-feudal
    """
    found, console = None if run is None else subject.find(run), output.console()
    if once or not (sys.stdin.isatty() and sys.stdout.isatty()) or console.is_dumb_terminal:
        width = console.width if console.is_terminal else PIPED_COLUMNS
        runs = listing.RunList(found.runs if found else None)
        return console.print(panels.picture(runs, width, not console.encoding.startswith("utf")), soft_wrap=True)
    from rlaunch.cli.dashboard.app import Dashboard  # Textual is slow to import

    if chosen := Dashboard(found).run():
        attach_to(chosen, None)
