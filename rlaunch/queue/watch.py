"""Cheap signs that the queue should be looked at again, so that the runner can ask for them many times a second."""

import os
from contextlib import suppress
from pathlib import Path

from rlaunch.common.errors import UserError
from rlaunch.runs.identity import Identity
from rlaunch.runs.rundir import RunDir


def _version(path: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


class Watch:
    def __init__(self) -> None:
        self._files: dict[Path, tuple[int, int] | None] = {}
        self._keepers: list[Identity] = []

    def add_file(self, path: Path) -> None:
        self._files[path] = _version(path)

    def add_run(self, run: RunDir) -> None:
        """A run can end only by a change in one process's record, or by its keeper's exit."""
        with suppress(UserError, OSError):
            if (keeper := run.keeper.read()) and keeper.identity.is_alive():
                self._keepers.append(keeper.identity)
                for member in run.manifest().members:
                    if not member.optional:
                        self.add_file(run.record(member.name).path)

    def has_news(self) -> bool:
        is_changed = any(_version(path) != version for path, version in self._files.items())
        return is_changed or not all(keeper.is_alive() for keeper in self._keepers)
