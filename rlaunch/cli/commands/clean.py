"""`rlaunch clean`."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import options
from rlaunch.common.errors import RunError
from rlaunch.runs import home
from rlaunch.runs.status import is_elsewhere, is_live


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
    for run in filter(is_live, named):
        where = f" on {run.manifest().launches[-1].host}" if run.manifest_file.read() and is_elsewhere(run) else ""
        raise RunError(f"{run.name} is live{where}, so nothing was removed. Stop it first: `rlaunch down {run.name}`.")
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
    problems = []
    for run in ended:
        try:
            remove_run(run)
        except (RunError, OSError) as error:
            problems.append(f"{run.name} was not removed: {error}")
    print(f"Removed {len(ended) - len(problems)} run(s).")
    if problems:
        raise RunError("\n".join(problems))
