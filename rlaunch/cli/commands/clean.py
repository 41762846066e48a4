"""`rlaunch clean`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import RunError
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live

if TYPE_CHECKING:
    from rlaunch.queue.sweep import SweepDir


def _refusal(name: str, state: str) -> RunError:
    return RunError(f"{name} is {state}, so nothing was removed. Stop it first: `rlaunch down {name}`.")


def _named(names: Sequence[str]) -> tuple[list[RunDir], list["SweepDir"]]:
    from rlaunch.queue import sweep

    folders = {name: folder for name in names if (folder := sweep.named(name))}
    runs = [home.find_run(name, even_broken=True) for name in names if name not in folders]
    runs += [run for folder in folders.values() for run in folder.runs()]
    for folder in filter(None, [*folders.values(), *map(sweep.going_sweep_of, runs)]):
        if folder.is_running():
            raise _refusal(folder.name, "going, and needs its runs")
    for run in filter(is_live, runs):
        is_away = run.manifest_file.read() and is_elsewhere(run)
        raise _refusal(run.name, f"live on {run.manifest().launches[-1].host}" if is_away else "live")
    return list({run.path: run for run in runs}.values()), list(folders.values())


def _all_ended() -> tuple[list[RunDir], list["SweepDir"]]:
    from rlaunch.queue import sweep

    for folder in sweep.live_sweeps():
        output.note(f"{folder.name} is going, so its runs stay.")
    runs = [run for run in home.all_runs() if not is_live(run) and not sweep.going_sweep_of(run)]
    return runs, [
        folder for folder in sweep.all_sweeps() if not (folder.is_running() or any(map(is_live, folder.runs())))
    ]


def clean(
    runs: options.Runs = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
) -> None:
    """Delete ended runs and sweeps, after listing them and asking.

    \b
    Examples:
      rlaunch clean
      rlaunch clean pong-a3c-2 --yes
    """
    from rich.filesize import decimal

    from rlaunch.launch.removal import remove_run, size_on_disk
    from rlaunch.queue import sweep

    ended, folders = _named(runs) if runs else _all_ended()
    for run in ended:
        print(f"{run.path}  ({decimal(size_on_disk(run))})")
    for folder in folders:
        print(f"{folder.path}  (the sweep's settings and code)")
    if not (ended or folders) or dry_run:
        print("Nothing was removed." if ended or folders else "There is no ended run to remove.")
        return
    if not yes:
        sweeps = f" and {len(folders)} sweep(s)" * bool(folders)
        print(f"Delete these {len(ended)} run(s){sweeps}, checkpoints too? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("\nNothing was removed. --yes skips this question.")
            return
    problems = []
    for run in ended:
        try:
            if going := sweep.going_sweep_of(run):
                raise RunError(f"{going.name} has just been continued.")
            remove_run(run)
        except (RunError, OSError) as error:
            problems.append(f"{run.name} was not removed: {error}")
    print(f"Removed {len(ended) - len(problems)} run(s).")
    for folder in folders:
        try:
            sweep.forget(folder)
        except (RunError, OSError) as error:
            problems.append(f"{folder.name} was not removed: {error}")
    if problems:
        raise RunError("\n".join(problems))
