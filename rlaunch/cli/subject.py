"""What a name on the command line means: one run, or a sweep's runs."""

import os
from collections.abc import Callable
from typing import NamedTuple

from rlaunch.common.errors import RunError, UserError, suggest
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
    from rlaunch.queue import sweep

    folder = sweep.existing(name)
    return Subject(folder.runs, name, folder.is_running) if folder else None


def find(name: str | None) -> Subject:
    """With no name, the only live run, or else the only run."""
    try:
        return Subject.of(home.choose_run(name, prefer=is_live))
    except home.NoSuchRunError:
        if name and (found := find_sweep(name)):
            return found
        raise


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
