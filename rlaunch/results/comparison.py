"""Runs side by side, with those that differ only in their seed grouped."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.common.intervals import half_width
from rlaunch.curves.reading import RETURN as RETURN
from rlaunch.results import aggregates, grouping
from rlaunch.results.aggregates import Aggregate, Range, Scale
from rlaunch.results.grouping import differing as differing
from rlaunch.results.reading import Curve
from rlaunch.results.summary import Summary, summarise
from rlaunch.runs.progress import NonFinite, non_finite_name
from rlaunch.runs.rundir import RunDir

CURVE_POINTS = 200
Key = TypeVar("Key", bound=Hashable)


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
    task: str | None
    threshold: float | None
    final_value: float | None  # of the compared metric
    window: int  # how many logged values make that
    non_finite_return: NonFinite | None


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
    task: str | None
    method: str  # the label without the task
    threshold: float | None
    final_value: float | None
    value_interval: float | None
    human_normalised: float | None  # the final return, where a random policy has 0 and a human 1
    protocol: str | None


class Comparison(Struct, dict=True):
    threshold: float | None  # None where each task has its own
    runs: list[RunResult]
    groups: list[Group]
    metric: str  # what the curves and the threshold measure
    aggregates: list[Aggregate]
    scales: list[Scale]
    skipped: dict[str, str]  # why, by the run's name
    notes: list[str]

    @property
    def tasks(self) -> list[str | None]:
        return list(dict.fromkeys(group.task for group in self.groups))

    @property
    def curves(self) -> list[list[Curve]]:
        """Each group's runs' own curves. They are no field, since JSON has the groups' means."""
        return self.__dict__.setdefault("run_curves", [])


def _indices(keys: Iterable[Key]) -> dict[Key, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found


def _mean(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """With half its interval."""
    known = [value for value in values if value is not None]
    return (sum(known) / len(known), half_width(known)) if known else (None, None)


def _span(runs: Sequence[Summary]) -> Range | None:
    """From the worst start to the best finish."""
    finite = [values for run in runs if len(values := run.curve.values[np.isfinite(run.curve.values)])]
    return (float(min(v[0] for v in finite)), float(max(v[-1] for v in finite))) if finite else None


def _default_threshold(runs: Sequence[Summary], metric: str) -> float | None:
    targets = [run.profile.target_return for run in runs if run.profile.target_return is not None]
    if targets and metric == RETURN:
        return min(targets)
    span = _span(runs)
    return float(f"{span[0] + 0.9 * (span[1] - span[0]):.3g}") if span else None


def _mean_curve(curves: Sequence[Curve]) -> list[tuple[float, float, float]]:
    """A run that ended before the others counts at its last return."""
    if not (curves := [curve for curve in curves if len(curve)]):
        return []
    first, last = max(curve.steps[0] for curve in curves), max(curve.steps[-1] for curve in curves)
    steps = np.unique(np.linspace(first, last, CURVE_POINTS).round())
    columns = np.transpose([np.interp(steps, curve.steps, curve.values) for curve in curves]).tolist()
    return [(step, sum(at) / len(at), half_width(at) or 0) for step, at in zip(steps.tolist(), columns, strict=True)]


def _median_or_never(values: Sequence[float | None]) -> float | None:
    middle = median(math.inf if value is None else value for value in values)
    return None if middle == math.inf else middle


def _result(
    run: Summary, metric: str, settings: grouping.Settings, task: str | None, threshold: float | None
) -> RunResult:
    status, value = run.status, run.final_return if metric == RETURN else run.final_value
    step, seconds = run.first_crossing(threshold)
    return RunResult(
        status.name, status.state, run.seed, run.step, status.seconds, run.final_return,
        step, seconds, settings, status.metrics,
        task, threshold, value, run.curve.window, non_finite_name(run.final_return),
    )  # fmt: skip


def _group(label: str, method: str, results: Sequence[RunResult], runs: Sequence[Summary]) -> Group:
    final_return, interval = _mean(result.final_return for result in results)
    final_value, value_interval = _mean(result.final_value for result in results)
    names = dict.fromkeys(name for result in results for name in result.metrics)
    protocol, human_normalised = runs[0].protocol(), None
    if protocol and final_return is not None and (scores := runs[0].reference_scores()):
        human_normalised = Scale(None, *scores, "reference").apply(final_return)
    return Group(
        label=label,
        settings=results[0].settings,
        runs=[result.name for result in results],
        final_return=final_return,
        interval=interval,
        reached=sum(result.steps_to_threshold is not None for result in results),
        steps_to_threshold=_median_or_never([result.steps_to_threshold for result in results]),
        seconds_to_threshold=_median_or_never([result.seconds_to_threshold for result in results]),
        curve=_mean_curve([run.curve for run in runs]),
        metrics={name: _mean(result.metrics.get(name) for result in results)[0] or 0.0 for name in names},
        task=results[0].task,
        method=method,
        threshold=results[0].threshold,
        final_value=final_value,
        value_interval=value_interval,
        human_normalised=human_normalised,
        protocol=protocol,
    )


def _aggregate(label: str, results: Sequence[RunResult], scales: Sequence[Scale]) -> Aggregate:
    by_task, scale_of = defaultdict(list), {scale.task: scale for scale in scales}
    for result in results:
        if (score := result.final_value) is not None:
            by_task[result.task].append(scale_of[result.task].apply(score) if result.task in scale_of else score)
    if not (scores := list(by_task.values())):
        return Aggregate(label, [], 0, None, None)
    iqm, interval = aggregates.interquartile_mean(scores), aggregates.bootstrap_interval(scores)
    return Aggregate(label, list(by_task), sum(map(len, scores)), iqm, interval)


def _summaries(runs: Sequence[RunDir], metric: str) -> tuple[list[Summary], dict[str, str]]:
    summaries, skipped = [], {}
    for run in runs:
        try:
            summaries.append(summarise(run, metric))
        except (UserError, OSError, ValueError, LookupError, OverflowError) as error:
            skipped[run.name] = str(error)
    if not summaries:
        raise RunError(next(iter(skipped.values()), "There are no runs to compare."))
    if metric not in (logged := {name for summary in summaries for name in summary.logged}):
        raise UserError(f"--metric: none of these runs has logged '{metric}'. {suggest(metric, logged)}")
    return summaries, skipped


def _notes(run: Summary, metric: str) -> Iterable[str]:
    name = run.status.name
    if run.status.state != "finished":
        yield f"{name} is {run.status.state}, at step {run.status.step:,}."
    if run.is_from_earlier_attempt:
        yield f"{name} started again, and counts with its earlier, longer curve, to step {run.step:,}."
    if non_finite_name(run.final_value):
        yield f"{name} diverged: its {metric} is NaN or infinite at step {run.curve.steps[-1]:,}."
    elif not len(run.curve) and run.status.state == "finished":
        yield f"{name} has logged no {metric}, and is not in the mean. `rlaunch doctor {name}` says what it logged."


def _method_labels(runs: Sequence[Summary], settings: Sequence[grouping.Settings], legend: Sequence[str]) -> list[str]:
    """For each run, the name of its settings apart from the task."""
    members = list(_indices(map(grouping.identity, settings)).values())
    names = [runs[own[0]].status.name + (f" +{len(own) - 1}" if len(own) > 1 else "") for own in members]
    profiles = [runs[own[0]].status.profile for own in members]
    labels = grouping.labels([settings[own[0]] for own in members], profiles, names)
    if legend and (len(legend) != len(labels) or len(set(legend)) != len(labels)):
        raise UserError(f"--legend: give {len(labels)} different name(s), in this order: {'; '.join(labels)}.")
    by_run = {index: label for own, label in zip(members, legend or labels, strict=True) for index in own}
    return [by_run[index] for index in range(len(runs))]


def compare(
    runs: Sequence[RunDir],
    threshold: float | None = None,
    metric: str = RETURN,
    *,
    task_key: str | None = None,
    ranges: Mapping[str, Range] | None = None,
    legend: Sequence[str] = (),
    minimize: bool = False,
) -> Comparison:
    """A run that cannot be read is left out, and named in `skipped`."""
    if threshold is not None and not math.isfinite(threshold):
        raise UserError("--threshold: give a finite number, such as 18.")
    summaries, skipped = _summaries(runs, metric)
    tasks, untasked = zip(*(grouping.take_task(run.settings, task_key) for run in summaries), strict=True)
    if task_key and not any(tasks):
        raise UserError(f"--task: no run has a setting, variable or option named '{task_key}'. Try --task vars.NAME.")
    on_task = {task: [summaries[index] for index in own] for task, own in _indices(tasks).items()}
    thresholds = {t: _default_threshold(own, metric) if threshold is None else threshold for t, own in on_task.items()}
    differences = differing([run.settings for run in summaries])
    results = [
        _result(run, metric, settings, task, thresholds[task])
        for run, settings, task in zip(summaries, differences, tasks, strict=True)
    ]
    methods = _method_labels(summaries, grouping.methods(untasked, tasks), legend)
    scales = aggregates.choose_scales(
        {task: span for task, own in on_task.items() if (span := _span(own))},
        {task: own[0].reference_scores() if metric == RETURN else None for task, own in on_task.items()},
        ranges or {},
    )
    comparison = Comparison(
        threshold=thresholds[tasks[0]] if len(set(thresholds.values())) == 1 else None,
        runs=results,
        groups=[],
        metric=metric,
        aggregates=[_aggregate(label, [results[i] for i in own], scales) for label, own in _indices(methods).items()],
        scales=scales,
        skipped=skipped,
        notes=[note for run in summaries for note in _notes(run, metric)],
    )
    for (task, method), own in _indices(zip(tasks, methods, strict=True)).items():
        label = f"{task}: {method}" if task and len(on_task) > 1 else method
        members = [summaries[index] for index in own]
        comparison.curves.append([run.curve for run in members])
        comparison.groups.append(_group(label, method, [results[index] for index in own], members))
    return comparison
