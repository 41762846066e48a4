"""Keeping a live run whole when the user renames or moves its directory."""

import os
from contextlib import suppress

from rlaunch.runs.rundir import RunDir


class Anchor:
    """The run's programs know only the old path, so until they end it is made a link to the new one (Linux only)."""

    def __init__(self, run: RunDir) -> None:
        self._path, self._folder = run.path, os.open(run.path, os.O_RDONLY | os.O_DIRECTORY)

    def hold(self) -> None:
        if os.path.exists(self._path):
            return
        with suppress(OSError):
            if os.path.isdir(new_path := os.readlink(f"/proc/self/fd/{self._folder}")):
                if self._path.is_symlink():  # it was moved again
                    self._path.unlink()
                self._path.symlink_to(new_path)

    def let_go(self) -> None:
        if self._path.is_symlink():
            self._path.unlink()
