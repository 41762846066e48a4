"""Deleting an ended run, or its older checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rlaunch.common.errors import RunError
from rlaunch.launch.shutdown import end_processes, exclusively
from rlaunch.launch.snapshot import working_copy
from rlaunch.runs import home
from rlaunch.runs.checkpoints import is_sound
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


def size_of(path: Path) -> int:
    """Of a file or a folder, without what its links lead to."""
    if path.is_file():
        return path.lstat().st_size
    return sum(os.lstat(os.path.join(folder, name)).st_size for folder, _, names in os.walk(path) for name in names)


@contextmanager
def _while_ended(run: RunDir) -> Iterator[None]:
    with exclusively(run) if run.path.exists() else nullcontext():
        if is_live(run):
            raise RunError(f"{run.name} has just been resumed, so it stays.")
        yield


def remove_run(run: RunDir) -> None:
    with _while_ended(run):
        if run.manifest_file.read():
            end_processes(run)  # without its directory, nothing could find what a crash left
            working_copy.leave(run)
        home.delete_run(run)


def older_checkpoints(run: RunDir) -> list[Path]:
    """Those before the latest that is whole. A script's own files are never taken for checkpoints."""
    manifest = run.manifest_file.read()
    if manifest is None or not manifest.built_in or run.checkpoints.is_symlink():
        return []
    paths = [run.checkpoint(step) for step in run.saved_steps()]
    return next((paths[index + 1 :] for index, path in enumerate(paths) if is_sound(path)), [])


def thin_checkpoints(run: RunDir) -> None:
    with _while_ended(run):
        for path in older_checkpoints(run):
            path.unlink()
