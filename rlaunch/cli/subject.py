"""What a name on the command line means: one run, or a sweep's runs."""

import os
from collections.abc import Callable
from typing import NamedTuple

from rlaunch.cli import output
from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.queue import sweep
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


class Subject(NamedTuple):
    """A sweep gains runs while it goes on, so they are asked for each time."""

    runs: Callable[[], list[RunDir]]
    sweep: str | None = None
    may_gain_runs: Callable[[], bool] = lambda: False

    @classmethod
    def of(cls, run: RunDir) -> "Subject":
        return cls(lambda: [run])


def find_sweep(name: str) -> Subject | None:
    """A run of the same name comes first."""
    folder = sweep.named(name)
    return Subject(folder.runs, name, folder.is_running) if folder else None


def find(name: str | None) -> Subject:
    """With no name, the only live run, or else the only run."""
    try:
        return Subject.of(home.choose_run(name, prefer=is_live))
    except home.NoSuchRunError:
        if name and (found := find_sweep(name)):
            return found
        raise


def best_run(name: str | None) -> RunDir:
    """For commands that take one run's checkpoint: of a search its best trial, and of a grid its best run."""
    if not (found := find(name)).sweep:
        return found.runs()[0]
    chosen, why = sweep.best_run(sweep.SweepDir(found.sweep))
    output.note(f"Taking {chosen.name}, {why} of the sweep {name}.")
    return chosen


def live_run(name: str | None) -> RunDir:
    """For commands that act on one live run: of a sweep, the only one that is going."""
    if not (found := find(name)).sweep:
        return found.runs()[0]
    if len(going := list(filter(is_live, found.runs()))) != 1:
        choices = f"Name one: {', '.join(run.name for run in going)}." if going else f"See `rlaunch status {name}`."
        raise UserError(f"The sweep {name} has {len(going)} live runs, and this command takes one. {choices}")
    return going[0]


def process_names(run: RunDir) -> list[str]:
    try:
        return [member.name for member in run.manifest().members]
    except RunError:  # damaged, or removed meanwhile
        return []


def has_process(run: RunDir, name: str) -> bool:
    """One that was scaled away still has its log."""
    return name in process_names(run) or (name.replace("-", "_").isidentifier() and os.path.exists(run.log(name)))


def check_process(subject: Subject, name: str) -> str:
    runs = subject.runs()
    if runs and not any(has_process(run, name) for run in runs):
        hint = suggest(name, process_names(runs[0]))
        raise UserError(f"{subject.sweep or runs[0].path.name} has no process named '{name}'. {hint}")
    return name


def find_with_process(name: str | None, process: str | None) -> tuple[Subject, str | None]:
    """A lone argument that names no run may name a process of the only run that fits."""
    try:
        subject = find(name)
    except UserError as error:
        if name is None or process is not None:
            raise
        try:
            return find_with_process(None, name)
        except UserError:
            raise error from None
    return subject, process and check_process(subject, process)
