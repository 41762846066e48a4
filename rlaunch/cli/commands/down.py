"""`rlaunch down`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.runs import home
from rlaunch.runs.status import is_live, read_status


def down(
    run: options.Run = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every live run.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process.

    \b
    Example:
      rlaunch down pong-feudal
    """
    from rlaunch.cli.views import status as status_view
    from rlaunch.launch.shutdown import stop_run

    if every and run:
        raise UserError("Name a run or give --all, not both.")
    targets = [r for r in home.all_runs() if is_live(r) or not r.outcome.read()] if every else None
    for chosen in [home.choose_run(run, prefer=is_live)] if targets is None else targets:
        stop_run(chosen, "`rlaunch down` was run")
        status = read_status(chosen)
        console = output.console()
        console.print(status_view.headline(status), status_view.progress_line(status), sep="\n", soft_wrap=True)
