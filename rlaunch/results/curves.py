"""A run's whole curve of one metric, as arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlaunch.common.errors import RunError
from rlaunch.config.schema import Profile
from rlaunch.curves.arrangement import NO_LIMIT, arrange, reach
from rlaunch.curves.store import Index, Store
from rlaunch.curves.tags import default_window
from rlaunch.runs import metrics
from rlaunch.runs.rundir import RunDir

RETURN = "return"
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

    def record_highs(self) -> "Curve":
        """The steady points that are higher than all before. Any threshold is first crossed at one of them."""
        steady = self.select(slice(self.first_steady, None))
        values = np.where(np.isfinite(steady.values), steady.values, -np.inf)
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


def _averaged(curve: Curve, window: int) -> Curve:
    """A curve that is shorter than its window is steady only at its end."""
    means = trailing_means(curve.values, window)
    return Curve(curve.steps, curve.seconds, means, max(min(window, len(curve)) - 1, 0), window)


def _of_points(points: NDArray[np.void]) -> Curve:
    return Curve(points["step"], points["seconds"], points["value"])


class Curves:
    """What one run has logged: a script's from its store, and an agent's from metrics.jsonl."""

    def __init__(self, run: RunDir, profile: Profile) -> None:
        self._store, self._profile = Store(run), profile
        self.index: Index | None = self._store.read_index()
        self._rows = [] if self.index else metrics.read_all(run)

    def names(self) -> list[str]:
        logged = self.index.by_tag() if self.index else {name for row in self._rows for name in row.scalars}
        return [RETURN, *sorted(set(logged) - {RETURN})]

    def is_from_earlier_attempt(self) -> bool:
        """Whether the script started again, and has not yet come as far as before."""
        if self.index is None:
            return False
        arrangement = arrange(self.index.by_tag().get(self.index.return_tag or "", []), self.index.restarts)
        return reach(arrangement.curve) != reach(arrangement.latest)

    def _stored(self, index: Index, tag: str) -> Curve:
        pieces = []
        for part in arrange(index.by_tag().get(tag, []), index.restarts).curve:
            path = self._store.path(part.series)
            if not path.is_file() or not 0 <= part.series.count * _POINT.itemsize <= path.stat().st_size:
                raise RunError(f"{path} is missing or cut short. Restore it from a copy.")
            points = np.fromfile(path, _POINT, part.series.count)
            points["step"] += part.shift
            pieces.append(points if part.limit == NO_LIMIT else points[points["step"] <= part.limit])
        points = pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, _POINT), *pieces])
        if np.any(points["step"][1:] < points["step"][:-1]):
            points = points[np.argsort(points["step"], kind="stable")]
        return _of_points(points)

    def as_logged(self, name: str) -> Curve:
        if self.index:
            return self._stored(self.index, (self.index.return_tag or "") if name == RETURN else name)
        rows = ((row, row.mean_return if name == RETURN else row.scalars.get(name)) for row in self._rows)
        return _of_points(np.array([(row.step, row.seconds, v) for row, v in rows if v is not None], _POINT))

    def means(self, name: str) -> Curve:
        """As `status` and `compare` judge it. An agent logs means, and a script's values are averaged here."""
        curve, profile = self.as_logged(name), self._profile
        if self.index:
            is_return = name in (RETURN, self.index.return_tag)
            return _averaged(curve, max(self.index.window, 1) if is_return else default_window(name))
        if not profile.built_in:  # a run from before the store, whose rows are single values
            return _averaged(curve, default_window((profile.metrics and profile.metrics.tag) or ""))
        steady = next((row.step for row in self._rows if row.episodes >= profile.return_window), NO_LIMIT)
        return Curve(curve.steps, curve.seconds, curve.values, int(np.searchsorted(curve.steps, steady)))
