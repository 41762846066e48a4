"""`rlaunch clean`."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from shutil import rmtree
from typing import Annotated, NamedTuple

import typer
from rich.filesize import decimal

from rlaunch.cli import listing, options, output
from rlaunch.common.errors import RunError
from rlaunch.launch import removal
from rlaunch.queue import sweep
from rlaunch.runs import home, private
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live


class Deletion(NamedTuple):
    name: str
    what: str
    size: int
    carry_out: Callable[[], None]


def _refusal(name: str, state: str) -> RunError:
    return RunError(f"{name} is {state}, so nothing was removed. Stop it first: `rlaunch down {name}`.")


def _passing(runs: list[RunDir], filters: listing.Filters) -> list[RunDir]:
    passes = filters.predicate()
    return [run for run in runs if passes(listing.status_or_damaged(run))] if filters else runs


def _awaited() -> dict[str, str]:
    """The runs and sweeps that were named in the `--after` of one that has not ended, with that one's name."""
    records = [(run.name, run.manifest_file.read()) for run in home.unended_runs() if is_live(run)]
    followers = [*records, *((folder.name, folder.record.read()) for folder in sweep.live_sweeps())]
    awaited = {record.after: name for name, record in followers if record and record.after}
    folders = {folder: name for first, name in awaited.items() if (folder := sweep.named(first))}
    return awaited | {run.name: name for folder, name in folders.items() for run in folder.runs()}


def _named(names: Sequence[str], filters: listing.Filters) -> tuple[list[RunDir], list[sweep.SweepDir]]:
    folders = {name: folder for name in names if (folder := sweep.named(name))}
    runs = [home.find_run(name, even_broken=True) for name in names if name not in folders]
    runs = _passing(runs + [run for folder in folders.values() for run in folder.runs()], filters)
    for folder in filter(None, [*folders.values(), *map(sweep.going_sweep_of, runs)]):
        if folder.is_running():
            raise _refusal(folder.name, "going, and needs its runs")
    for first, follower in _awaited().items():
        if first in {*folders, *(run.name for run in runs)}:
            raise _refusal(follower, f"still to use the output of {first}")
    for run in filter(is_live, runs):
        is_away = run.manifest_file.read() and is_elsewhere(run)
        raise _refusal(run.name, f"live on {run.manifest().launches[-1].host}" if is_away else "live")
    return list({run.path: run for run in runs}.values()), list(folders.values())


def _all_ended(filters: listing.Filters) -> tuple[list[RunDir], list[sweep.SweepDir]]:
    for folder in sweep.live_sweeps():
        output.note(f"{folder.name} is going, so its runs stay.")
    runs = [run for run in _passing(home.all_runs(), filters) if not is_live(run) and not sweep.going_sweep_of(run)]
    folders, awaited = [folder for folder in sweep.all_sweeps() if not folder.is_running()], _awaited()
    for follower in dict.fromkeys(awaited.values()):
        output.note(f"{follower} has not ended, so what it follows stays.")
    return [it for it in runs if it.name not in awaited], [it for it in folders if it.name not in awaited]


def _remove_run(run: RunDir) -> None:
    if going := sweep.going_sweep_of(run):
        raise RunError(f"{going.name} has just been continued.")
    removal.remove_run(run)


def _whole(runs: list[RunDir], folders: list[sweep.SweepDir], is_filtered: bool) -> list[Deletion]:
    """A sweep goes with the last of its runs."""
    deletions = [Deletion(it.name, str(it.path), removal.size_of(it.path), partial(_remove_run, it)) for it in runs]
    going: set[Path] = {run.path for run in runs}
    for folder in folders:
        if (its := {run.path for run in folder.runs()}) <= going and (its or not is_filtered):
            what = f"{folder.path}, the sweep's settings and code"
            deletions.append(Deletion(folder.name, what, removal.size_of(folder.path), partial(sweep.forget, folder)))
    return deletions


def _abandoned() -> list[Deletion]:
    folders = private.abandoned([run.path for run in home.all_runs()] + [it.path for it in sweep.all_sweeps()])
    return [
        Deletion(place, f"the variables and hooks of {place}, which has gone", removal.size_of(it), partial(rmtree, it))
        for it, place in folders.items()
    ]


def _older_checkpoints(runs: list[RunDir]) -> list[Deletion]:
    deletions = []
    for run in runs:
        if older := removal.older_checkpoints(run):
            what, size = f"{len(older)} older checkpoint(s) in {run.checkpoints}", sum(map(removal.size_of, older))
            deletions.append(Deletion(run.name, what, size, partial(removal.thin_checkpoints, run)))
    return deletions


def clean(
    filters: listing.Filters,
    runs: options.Runs = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Delete only an agent's checkpoints, except the best and the latest.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Only list them.")] = False,
) -> None:
    """Delete ended runs and sweeps, after listing them and asking.

    \b
    Examples:
      rlaunch clean pong-a3c-2 --yes
      rlaunch clean --state failed --older-than 2w
      rlaunch clean --checkpoints
    """
    ended, folders = _named(runs, filters) if runs else _all_ended(filters)
    deletions = _older_checkpoints(ended) if checkpoints else _whole(ended, folders, bool(filters))
    if not (checkpoints or filters):
        places = {os.path.realpath(run.path) for run in ended}
        deletions += [deletion for deletion in _abandoned() if not runs or deletion.name in places]
    if not deletions:
        nothing = "older checkpoint" if checkpoints else "such ended run" if filters else "ended run"
        print(f"There is no {nothing} to remove.")
        return
    for deletion in deletions:
        print(f"{deletion.what}  ({decimal(deletion.size)})")
    print(f"This would free {decimal(sum(deletion.size for deletion in deletions))}.")
    if dry_run:
        print("Nothing was removed.")
        return
    if not yes:
        question = "Delete these checkpoints?" if checkpoints else f"Delete these {len(ended)} run(s), checkpoints too?"
        print(f"{question} [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("\nNothing was removed. --yes skips this question.")
            return
    problems = {}
    for deletion in deletions:
        try:
            deletion.carry_out()
        except (RunError, OSError) as error:
            problems[deletion.name] = f"{deletion.name} was not removed: {error}"
    count = len({deletion.name for deletion in deletions} & {run.name for run in ended} - set(problems))
    print(f"Removed the older checkpoints of {count} run(s)." if checkpoints else f"Removed {count} run(s).")
    if problems:
        raise RunError("\n".join(problems.values()))
