"""Choosing a checkpoint that is whole. This needs no torch: the files are zip archives with checksums."""

import pickletools
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from rlaunch.common.errors import RunError
from rlaunch.runs.files import replacing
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


def step_of(path: Path) -> int | None:
    """The step of a sound checkpoint. Its pickle is only read as a list of opcodes, so nothing in it runs."""
    if not is_sound(path):
        return None
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        try:
            values = [
                value
                for op, value, _ in pickletools.genops(archive.read(pickles[0]))
                if "INT" in op.name or "UNICODE" in op.name or op.name == "LONG1"
            ]
            # The step is the first field of the tally.
            return next(value for value in values[values.index("tally") :] if isinstance(value, int))
        except (ValueError, IndexError, StopIteration):
            return None


def latest_saved_step(run: RunDir, tell: Callable[[str], object]) -> int | None:
    """The step that training can go on from. That is best.pt's where no later checkpoint is left whole."""
    best = step_of(run.best_checkpoint)
    try:
        newest = newest_sound(run, tell)
    except RunError:
        if best is None:
            raise
        newest = None
    if best is not None and (newest is None or best > newest):
        tell(f"The latest checkpoint that is left is best.pt, of step {best:,}.")
        return best
    return newest


def ensure_checkpoint(run: RunDir, step: int) -> None:
    """Make the checkpoint of `latest_saved_step` an ordinary one, which training loads."""
    if not is_sound(run.checkpoint(step)) and step_of(run.best_checkpoint) == step:
        with run.best_checkpoint.open("rb") as best, replacing(run.checkpoint(step), durable=True) as file:
            shutil.copyfileobj(best, file)
