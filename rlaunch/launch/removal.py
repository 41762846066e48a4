"""Deleting an ended run."""

import os
from contextlib import nullcontext

from rlaunch.common.errors import RunError
from rlaunch.launch.shutdown import end_processes, exclusively
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live


def size_on_disk(run: RunDir) -> int:
    return sum(os.lstat(os.path.join(folder, name)).st_size for folder, _, names in os.walk(run.path) for name in names)


def remove_run(run: RunDir) -> None:
    with exclusively(run) if run.path.exists() else nullcontext():
        if is_live(run):
            raise RunError(f"{run.name} has just been resumed, so it stays.")
        if run.manifest_file.read():
            end_processes(run)  # without its directory, nothing could find what a crash left
        home.delete_run(run)
