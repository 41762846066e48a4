"""`rlaunch clean`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options
from rlaunch.common.errors import RunError
from rlaunch.runs import home
from rlaunch.runs.status import is_live


def clean(
    runs: options.Runs = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
) -> None:
    """Delete ended runs, after listing them and asking.

    \b
    Examples:
      rlaunch clean
      rlaunch clean pong-a3c-2 --yes
    """
    from rich.filesize import decimal

    from rlaunch.launch.removal import remove_run, size_on_disk

    named = [home.find_run(name, even_broken=True) for name in runs or []]
    if live := [run.path.name for run in named if is_live(run)]:
        raise RunError(f"{live[0]} is live, so nothing was removed. Stop it first: `rlaunch down {live[0]}`.")
    ended = named or [run for run in home.all_runs() if not is_live(run)]
    for run in ended:
        print(f"{run.path}  ({decimal(size_on_disk(run))})")
    if not ended or dry_run:
        print("Nothing was removed." if ended else "There is no ended run to remove.")
        return
    if not yes:
        print(f"Delete these {len(ended)} run(s), checkpoints too? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("\nNothing was removed. --yes skips this question.")
            return
    for run in ended:
        remove_run(run)
    print(f"Removed {len(ended)} run(s).")
