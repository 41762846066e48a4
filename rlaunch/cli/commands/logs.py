"""`rlaunch logs`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options, subject


def logs(
    run: options.Run = None,
    process: options.ProcessName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends, or q is pressed.")] = False,
    lines: Annotated[int | None, typer.Option("--lines", "-n", min=0, help="Only each log's last lines.")] = None,
) -> None:
    """Print the output of a run or a sweep, also after it has ended.

    \b
    Example:
      rlaunch logs pong-feudal worker-0 -f
    """
    from rlaunch.cli.views.following import Follower

    follower = Follower(*subject.find_with_process(run, process), sys.stdout)
    if follow:
        follower.follow(lines)
    else:
        follower.show(lines, finish=True)
