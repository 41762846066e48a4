"""Runs side by side, with those that differ only in their seed grouped."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.intervals import half_width
from rlaunch.config.stored import flatten, public_settings, stored_profile
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import read_status

CURVE_POINTS = 200
RETURN = "return"
# Where and how a run was watched, which does not change what it learned.
_INCIDENTAL = (
    "seed", "description", "version", "python", "gpus", "cpus", "ports", "tensorboard", "tensorboard_host",
    "htop", "pdb", "visualise", "supervision", "checkpoints", "clip_every_seconds", "patience_steps",
    "slurm", "holdout",
)  # fmt: skip


class RunResult(Struct):
    name: str
    state: str
    seed: int
    step: int
    seconds: float
    final_return: float | None
    steps_to_threshold: int | None
    seconds_to_threshold: float | None
    settings: dict[str, Any]
    metrics: dict[str, float]


class Group(Struct):
    """Times to the threshold are medians, and None unless most runs reached it."""

    label: str
    settings: dict[str, Any]
    runs: list[str]
    final_return: float | None
    interval: float | None
    reached: int
    steps_to_threshold: float | None
    seconds_to_threshold: float | None
    curve: list[tuple[float, float, float]]  # step, mean return, half the interval
    metrics: dict[str, float]


class Comparison(Struct):
    threshold: float | None
    runs: list[RunResult]
    groups: list[Group]
    metric: str  # what the curves and the threshold measure


def differing(settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for one in settings for key in one if key.partition(".")[0] not in _INCIDENTAL)
    varying = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
    return [{key: one.get(key) for key in varying} for one in settings]


def _curves(runs: Sequence[RunDir], metric: str) -> list[list[Progress]]:
    """Each run's rows, with the metric in the place of the return."""
    curves = [metrics.read_all(run) for run in runs]
    if metric != RETURN:
        logged = {name for curve in curves for row in curve for name in row.scalars}
        if metric not in logged:
            raise UserError(f"--metric: none of these runs has logged '{metric}'. {suggest(metric, {RETURN, *logged})}")
        curves = [[replace(row, mean_return=row.scalars.get(metric)) for row in curve] for curve in curves]
    return [[row for row in curve if row.mean_return is not None] for curve in curves]


def _default_threshold(curves: list[list[Progress]]) -> float | None:
    """Nine tenths of the way from the worst start to the best finish."""
    starts, ends = ([curve[at].mean_return or 0 for curve in curves if curve] for at in (0, -1))
    return float(f"{min(starts) + 0.9 * (max(ends) - min(starts)):.3g}") if starts else None


def _mean_curve(curves: list[list[Progress]]) -> list[tuple[float, float, float]]:
    """A run that ended before the others counts at its last return."""
    if not (curves := [curve for curve in curves if curve]):
        return []
    first, last = max(curve[0].step for curve in curves), max(curve[-1].step for curve in curves)
    steps = np.unique(np.linspace(first, last, CURVE_POINTS).round())
    returns = [np.interp(steps, [row.step for row in c], [row.mean_return or 0 for row in c]) for c in curves]
    columns = np.transpose(returns).tolist()
    return [(step, fmean(at), half_width(at) or 0) for step, at in zip(steps.tolist(), columns, strict=True)]


def _median_or_never(values: Sequence[float | None]) -> float | None:
    middle = median(float("inf") if value is None else value for value in values)
    return None if middle == float("inf") else middle


def _group(results: list[RunResult], curves: list[list[Progress]]) -> Group:
    finals = [result.final_return for result in results if result.final_return is not None]
    more = f" +{len(results) - 1}" if len(results) > 1 else ""
    settings = results[0].settings
    short = " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in settings.items() if value is not None)
    return Group(
        label=short if 0 < len(short) <= 40 else f"{results[0].name}{more}",
        settings=settings,
        runs=[result.name for result in results],
        final_return=fmean(finals) if finals else None,
        interval=half_width(finals),
        reached=sum(result.steps_to_threshold is not None for result in results),
        steps_to_threshold=_median_or_never([result.steps_to_threshold for result in results]),
        seconds_to_threshold=_median_or_never([result.seconds_to_threshold for result in results]),
        curve=_mean_curve(curves),
        metrics={
            name: fmean(result.metrics[name] for result in results if name in result.metrics)
            for name in results[0].metrics
        },
    )


def compare(runs: Sequence[RunDir], threshold: float | None = None, metric: str = RETURN) -> Comparison:
    profiles = [stored_profile(run) for run in runs]
    curves = _curves(runs, metric)
    if threshold is None:
        targets = [profile.target_return for profile in profiles if profile.target_return is not None]
        threshold = min(targets) if targets and metric == RETURN else _default_threshold(curves)
    differences = differing([flatten(public_settings(profile)) for profile in profiles])
    results, members = [], defaultdict(list)
    for index, (run, profile, curve, settings) in enumerate(zip(runs, profiles, curves, differences, strict=True)):
        # One lucky early episode does not count as reaching the threshold.
        steady = (row for row in curve if row.episodes >= profile.return_window or not profile.built_in)
        hit = next((row for row in steady if threshold is not None and (row.mean_return or 0) >= threshold), None)
        status = read_status(run)
        results.append(
            RunResult(
                status.name, status.state, status.seed, status.step, status.seconds, status.mean_return,
                hit.step if hit else None, hit.seconds if hit else None, settings, status.metrics,
            )
        )  # fmt: skip
        members[json.dumps(settings)].append(index)
    groups = [_group([results[i] for i in group], [curves[i] for i in group]) for group in members.values()]
    return Comparison(threshold, results, groups, metric)
