"""A run's whole curves as arrays, and `open_run` for reading a run from Python. Neither needs torch."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rlaunch.common.errors import UserError, suggest
from rlaunch.config.stored import public_settings, stored_profile
from rlaunch.curves.arrangement import NO_LIMIT
from rlaunch.curves.reading import RETURN, Curves
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

Floats = NDArray[np.float64]
_POINT = np.dtype([("step", "<i8"), ("seconds", "<f8"), ("value", "<f8")])


@dataclass(frozen=True)
class Curve:
    """In order of steps. The means before `first_steady` rest on too few episodes to cross a threshold."""

    steps: NDArray[np.int64]
    seconds: Floats
    values: Floats
    first_steady: int = 0
    window: int = 1

    def __len__(self) -> int:
        return len(self.steps)

    def select(self, which: NDArray[np.intp] | NDArray[np.bool_] | slice) -> "Curve":
        return Curve(self.steps[which], self.seconds[which], self.values[which], window=self.window)

    def thinned(self, count: int) -> "Curve":
        """At most `count` points, the first and the last among them."""
        return self.select(np.linspace(0, len(self) - 1, min(len(self), count)).round().astype(np.intp))

    def records(self, sign: int) -> "Curve":
        """The steady points that beat all before, where a `sign` of -1 makes lower better. Any threshold is first
        crossed at one of them."""
        steady = self.select(slice(self.first_steady, None))
        values = np.where(np.isfinite(steady.values), sign * steady.values, -np.inf)
        return steady.select(values > np.maximum.accumulate(np.concatenate([[-np.inf], values]))[:-1])


def trailing_means(values: Floats, window: int) -> Floats:
    """The mean of each value and the `window - 1` before it, or of as many as there are.

    A window spans the end of one block of `window` values and the start of the next. Summing those two, rather than
    subtracting running totals, confines a NaN or a huge value to the windows that hold it.
    """
    if window == 1 or not len(values):
        return values
    blocks = np.concatenate([values, np.zeros(-len(values) % window)]).reshape(-1, window)
    with np.errstate(invalid="ignore", over="ignore"):
        sums = blocks.cumsum(axis=1)
        sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    sums[0] /= np.arange(1, window + 1)
    sums[1:] /= window
    return sums.ravel()[: len(values)]


def as_logged(curves: Curves, name: str) -> Curve:
    pieces = [np.empty(0, _POINT)]
    for part in curves.arrangement(name).curve:
        points = np.frombuffer(curves.store.read(part.series), _POINT).copy()
        points["step"] += part.shift
        pieces.append(points if part.limit == NO_LIMIT else points[points["step"] <= part.limit])
    points = pieces[1] if len(pieces) == 2 else np.concatenate(pieces)
    if np.any(points["step"][1:] < points["step"][:-1]):
        points = points[np.argsort(points["step"], kind="stable")]
    return Curve(points["step"], points["seconds"], points["value"])


def means(curves: Curves, name: str) -> Curve:
    """As `status` and `compare` judge it. A curve that is shorter than its window is steady only at its end."""
    curve, window = as_logged(curves, name), curves.window(name)
    first_steady = max(min(window, len(curve)) - 1, 0)
    return Curve(curve.steps, curve.seconds, trailing_means(curve.values, window), first_steady, window)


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
        return Curves(self._run).names()

    def curve(self, metric: str = RETURN) -> list[tuple[int, float]]:
        """Steps and values. "return" is the mean that `status` shows, and any other metric is as it was logged."""
        curves = Curves(self._run)
        if metric not in (names := curves.names()):
            raise UserError(f"{self.path.name} has not logged '{metric}'. {suggest(metric, names)}")
        curve = means(curves, metric) if metric == RETURN else as_logged(curves, metric)
        return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def open_run(name_or_path: str | os.PathLike[str]) -> Run:
    """The run with this name, or in this directory."""
    return Run(home.find_run(os.fspath(name_or_path)))
