"""The recent part of a learning curve."""

import math
from collections.abc import Sequence
from statistics import fmean, median

from rlaunch.runs.records import Progress


class Evidence:
    """Medians and means over the latest quarter of a run, so that a passing spike raises no alarm."""

    def __init__(self, rows: Sequence[Progress]) -> None:
        self.rows, self.latest = rows, rows[-1]
        self._recent = rows[-max(len(rows) // 4, 2) :]

    def recent(self, name: str) -> float | None:
        values = [row.scalars[name] for row in self._recent if name in row.scalars]
        return median(values) if values else None

    def recent_return(self) -> float | None:
        values = [value for row in self._recent if (value := row.mean_return) is not None and math.isfinite(value)]
        return fmean(values) if values else None

    def recent_episodes(self, window: int) -> int:
        """How many episodes `recent_return` rests on: the rows' windows may overlap or leave gaps."""
        return min(len(self._recent) * window, window + self.latest.episodes - self._recent[0].episodes)
