"""Choosing a checkpoint that is whole. This needs no torch: the files are zip archives with checksums."""

import zipfile
from collections.abc import Callable
from pathlib import Path

from rlaunch.common.errors import RunError
from rlaunch.runs.rundir import RunDir


def is_sound(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # damage can surface from any layer of zipfile
        return False


def newest_sound(run: RunDir, tell: Callable[[str], object]) -> int | None:
    """The step of the newest undamaged checkpoint, or None if none was ever saved."""
    steps = run.saved_steps()
    for step in steps:
        if is_sound(run.checkpoint(step)):
            return step
        tell(f"The checkpoint {run.checkpoint(step).name} is damaged, so the one before it is used.")
    if steps:
        raise RunError(
            f"Every checkpoint in {run.checkpoints} is damaged. Restore one from a copy, or start a new run."
        )
    return None
