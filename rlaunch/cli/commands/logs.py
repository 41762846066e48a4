"""`rlaunch logs`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options


def logs(
    run: options.Run = None,
    process: options.ProcessName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
    lines: Annotated[int | None, typer.Option("--lines", "-n", min=0, help="Only each log's last lines.")] = None,
) -> None:
    """Print a run's output, also after it has ended.

    \b
    Example:
      rlaunch logs pong-feudal worker-0 -f
    """
    from rlaunch.cli.views.following import Follower, choose_run_and_process

    follower = Follower(*choose_run_and_process(run, process), sys.stdout)
    follower.show(lines, finish=not follow)
    if follow:
        follower.follow()
