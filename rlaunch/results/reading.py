"""Reading a run from Python. It needs no torch."""

import os
from pathlib import Path
from typing import Any

import msgspec

from rlaunch.common.errors import UserError, suggest
from rlaunch.config.stored import public_settings, stored_profile
from rlaunch.results.curves import RETURN, Curves
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status


class Run:
    """Each attribute is read when it is asked for, so a live run can be followed."""

    def __init__(self, directory: RunDir) -> None:
        self._run = directory

    def __repr__(self) -> str:
        return f"open_run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._run.path

    @property
    def status(self) -> dict[str, Any]:
        """The object that `rlaunch status RUN --json` prints, except that a NaN stays NaN."""
        return msgspec.to_builtins(read_status(self._run))

    @property
    def settings(self) -> dict[str, Any]:
        """The run's profile, with every default filled in and without `environ`."""
        return public_settings(stored_profile(self._run))

    @property
    def metrics(self) -> list[str]:
        """The names that `curve` takes."""
        return Curves(self._run, stored_profile(self._run)).names()

    def curve(self, metric: str = RETURN) -> list[tuple[int, float]]:
        """Steps and values. "return" is the mean that `status` shows, and any other metric is as it was logged."""
        curves = Curves(self._run, stored_profile(self._run))
        if metric not in (names := curves.names()):
            raise UserError(f"{self.path.name} has not logged '{metric}'. {suggest(metric, names)}")
        curve = curves.means(metric) if metric == RETURN else curves.as_logged(metric)
        return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def open_run(name_or_path: str | os.PathLike[str]) -> Run:
    """The run with this name, or in this directory."""
    return Run(home.find_run(os.fspath(name_or_path)))
