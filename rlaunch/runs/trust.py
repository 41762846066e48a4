"""Whether a run was made here. One from elsewhere may name any interpreter, command or module."""

import os

from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir


def is_trusted(run: RunDir) -> bool:
    """Whether this user launched the run from this home. A rename keeps that true, and a copy does not."""
    manifest = run.manifest_file.read()
    if manifest is None or not manifest.launches[-1].trusted:
        return False
    launch = manifest.launches[-1]
    if launch.inodes is not None and launch.inodes == home.inodes(run):
        return True
    # Runs of format 1 have no inodes, and a home that was restored from a backup has new ones.
    return os.path.realpath(launch.dir) == os.path.realpath(run.path) and home.is_recorded(run)
