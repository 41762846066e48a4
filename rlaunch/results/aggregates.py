"""The interquartile mean across runs and tasks, with a stratified bootstrap interval.

Both are as in Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from rlaunch.common.errors import UserError, suggest
from rlaunch.results.reading import Floats

RESAMPLES = 10_000
MAX_BATCH_SCORES = 2_000_000
Range = tuple[float, float]


class Aggregate(Struct):
    """One method's scores on all of its tasks."""

    label: str
    tasks: list[str | None]
    runs: int
    iqm: float | None
    interval: Range | None


class Scale(Struct):
    """A task's scores are mapped so that `low` is 0 and `high` is 1."""

    task: str | None
    low: float
    high: float
    source: str  # "given", "reference" or "observed"

    def apply(self, score: float) -> float:
        return (score - self.low) / ((self.high - self.low) or 1)


def _iqm(scores: Floats, weights: Floats) -> Floats:
    """Along the last axis. With equal weights it drops the lowest and the highest `n // 4` scores."""
    order, count = np.argsort(scores, axis=-1), scores.shape[-1]
    cut = count // 4 / count
    ends = np.cumsum(weights[order], axis=-1)
    kept = np.clip(ends, cut, 1 - cut) - np.clip(ends - weights[order], cut, 1 - cut)
    return (np.take_along_axis(scores, order, axis=-1) * kept).sum(axis=-1) / kept.sum(axis=-1)


def _weights(by_task: Sequence[Sequence[float]]) -> Floats:
    """Every task counts alike, however many runs it has."""
    return np.concatenate([np.full(len(scores), 1 / len(scores) / len(by_task)) for scores in by_task])


def interquartile_mean(by_task: Sequence[Sequence[float]]) -> float:
    scores = np.concatenate(by_task, dtype=np.float64)
    return float(_iqm(scores, _weights(by_task))) if np.isfinite(scores).all() else math.nan


def bootstrap_interval(by_task: Sequence[Sequence[float]]) -> Range | None:
    """The middle 95% of the IQM when each task's runs are drawn again. It needs two runs of every task."""
    if min(map(len, by_task)) < 2 or math.isnan(interquartile_mean(by_task)):
        return None
    random, weights, estimates = np.random.default_rng(0), _weights(by_task), []
    batch = min(max(MAX_BATCH_SCORES // len(weights), 1), RESAMPLES)
    for _ in range(math.ceil(RESAMPLES / batch)):
        drawn = [random.choice(np.sort(scores), (batch, len(scores))) for scores in by_task]
        estimates.append(_iqm(np.concatenate(drawn, axis=1, dtype=np.float64), weights))
    low, high = np.percentile(np.concatenate(estimates), [2.5, 97.5])
    return float(low), float(high)


def parse_ranges(texts: Sequence[str]) -> dict[str, Range]:
    ranges = {}
    for text in texts:
        task, _, numbers = text.rpartition("=")
        try:
            low, high = map(float, numbers.split(","))
        except ValueError:
            low = high = math.nan
        if not task or not math.isfinite(high - low) or low == high:
            raise UserError(f"--range: write a task and two different scores, such as Pong=-21,21, not '{text}'.")
        ranges[task.strip()] = low, high
    return ranges


def choose_scales(
    observed: Mapping[str | None, Range], references: Mapping[str | None, Range | None], given: Mapping[str, Range]
) -> list[Scale]:
    """Scores on a single task stay as they are, unless a range is given for it."""
    for name in given:
        if name not in references:
            raise UserError(f"--range: no run has the task '{name}'. {suggest(name, filter(None, references))}")
    if len(references) == 1 and not given:
        return []
    scales = []
    for task, seen in observed.items():
        choices = {"given": given.get(task or ""), "reference": references[task], "observed": seen}
        scales.append(next(Scale(task, *chosen, source) for source, chosen in choices.items() if chosen))
    return scales
