"""Runs side by side, with a row for each setting. A row's figures are over seeds, and of runs that went all the way."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
from msgspec import Struct

from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.common.intervals import half_width
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.curves.arrangement import reach
from rlaunch.curves.reading import RETURN as RETURN
from rlaunch.curves.reading import Curves, missing_return_text
from rlaunch.curves.store import COUNTERS
from rlaunch.envs.families import built_in_family
from rlaunch.results import aggregates, grouping
from rlaunch.results.aggregates import Aggregate, Range, Scale
from rlaunch.results.grouping import differing, indices
from rlaunch.results.reading import Curve, as_logged, means
from rlaunch.runs.progress import NonFinite, non_finite_name
from rlaunch.runs.records import Cause
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

CURVE_POINTS = 200
DRAWN_POINTS = 2000
# A script that ends before this share of the steps of its longest fellow is short.
FULL_LENGTH = 0.9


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
    row: str = ""  # its group's label
    left_out: str | None = None  # why it is in no mean


class Group(Struct):
    """Times to the threshold are medians, and None unless most seeds reached it."""

    label: str
    settings: dict[str, Any]
    runs: list[str]  # those that its figures rest on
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
    seeds: int  # fewer than `runs` if a seed was run again
    left_out: list[str]
    step: int | None  # the median of its runs' last steps


class Comparison(Struct, dict=True):
    threshold: float | None  # None where each task has its own
    runs: list[RunResult]
    groups: list[Group]
    metric: str  # what the curves and the threshold measure
    aggregates: list[Aggregate]
    scales: list[Scale]
    skipped: dict[str, str]  # why, by the run's name
    notes: list[str]
    minimize: bool = False
    caveats: list[str] = []  # what a reader of the table must be told

    @property
    def tasks(self) -> list[str | None]:
        return list(dict.fromkeys(group.task for group in self.groups))

    @property
    def curves(self) -> list[list[Curve]]:
        """Each group's curve for each seed. They are no field, since JSON has the groups' means."""
        return self.__dict__.setdefault("seed_curves", [])


@dataclass(frozen=True)
class _Run:
    """What a comparison keeps of one run, which does not grow with a long curve."""

    folder: RunDir
    status: RunStatus
    profile: Profile
    settings: grouping.Settings
    seed: int
    logged: list[str]
    curve: Curve  # thinned
    count: int  # of its logged values
    records: dict[int, Curve]  # by the sign of what is better
    step: int
    final_return: float | None
    notes: list[str]

    @property
    def is_finished(self) -> bool:
        """A time limit is a setting, so the runs of a row had the same one."""
        return self.status.state == "finished" or self.status.cause == Cause.TIME_LIMIT

    @property
    def final_value(self) -> float | None:
        return float(self.curve.values[-1]) if len(self.curve) else None

    def first_crossing(self, threshold: float | None, sign: int) -> tuple[int, float] | tuple[None, None]:
        """The step and the seconds of training at which the mean first reached it."""
        records = self.records[sign]
        at = len(records) if threshold is None else int(np.searchsorted(sign * records.values, sign * threshold))
        return (None, None) if at == len(records) else (int(records.steps[at]), round(float(records.seconds[at]), 3))

    def reference_scores(self) -> Range | None:
        """A user's own family is not asked, since that would import what the run names."""
        env = self.profile.env
        if env is None or not env.id:
            return None
        family, game = built_in_family(env.id)
        return family.reference_scores(game, env) if family.reference_scores else None

    def protocol(self) -> str | None:
        env = self.profile.env
        return describe(env) if env and env.id and (describe := built_in_family(env.id)[0].protocol) else None


def _read(run: RunDir, metric: str) -> _Run:
    status, profile, curves = read_status(run), stored_profile(run), Curves(run)
    curve, step, final, notes = means(curves, metric), status.step, status.mean_return, []
    if profile.built_in:  # its first means rest on too few episodes
        episodes = as_logged(curves, COUNTERS["episodes"])
        steady = episodes.steps[episodes.values >= profile.return_window]
        curve = replace(curve, first_steady=int(np.searchsorted(curve.steps, steady[0])) if len(steady) else len(curve))
    elif len(returns := curve if metric == RETURN else means(curves, RETURN)):
        step, final = int(returns.steps[-1]), float(returns.values[-1])
    if reach((arrangement := curves.arrangement()).curve) != reach(arrangement.latest):
        notes.append(f"{run.name} started again, and counts with its earlier, longer curve, to step {step:,}.")
    if len(curve) and non_finite_name(curve.values[-1]):
        notes.append(f"{run.name} diverged: its {metric} is NaN or infinite at step {curve.steps[-1]:,}.")
    elif not len(curve) and status.state == "finished":
        is_chosen = metric == RETURN and not profile.built_in
        why = f": {missing_return_text(curves, profile.metrics, run.name)}" if is_chosen else ""
        notes.append(f"{run.name} has logged no {metric}, and is not in the mean{why}.")
    if run.manifest().restarts:
        notes.append(f"{run.name} ran more than one version of its code, since a process was restarted with edits.")
    settings, seed = grouping.settings_of(run, profile)
    if not profile.built_in and len(curves.arrangement().curve):
        settings |= {"metrics.tag": curves.index.return_tag, "metrics.window": curves.window()}
    records = {sign: curve.records(sign) for sign in (1, -1)}
    thinned = curve.thinned(DRAWN_POINTS)
    return _Run(run, status, profile, settings, seed, curves.names(), thinned, len(curve), records, step, final, notes)


def _read_all(folders: Sequence[RunDir], metric: str) -> tuple[list[_Run], dict[str, str]]:
    runs, skipped = [], {}
    for folder in folders:
        try:
            runs.append(_read(folder, metric))
        except (UserError, OSError, ValueError, LookupError, OverflowError) as error:
            skipped[folder.name] = str(error)
    if not runs:
        raise RunError(next(iter(skipped.values()), "There are no runs to compare."))
    if metric not in (logged := {name for run in runs for name in run.logged}):
        raise UserError(f"--metric: none of these runs has logged '{metric}'. {suggest(metric, logged)}")
    settings = grouping.comparable(*zip(*((run.settings, run.seed, run.folder) for run in runs), strict=True))
    return [replace(run, settings=own) for run, own in zip(runs, settings, strict=True)], skipped


def _why_left_out(fellows: Sequence[_Run], unfinished: bool) -> Iterable[str | None]:
    """For the runs of one row. An agent that finishes has reached its goal, and a script may count episodes."""
    finished = [run for run in fellows if run.is_finished and len(run.curve)]
    longest = max(finished, key=lambda run: run.curve.steps[-1], default=None)
    for run in fellows:
        if not run.is_finished and not unfinished:
            yield run.status.state
        elif not len(run.curve):
            yield "no value" if any(len(other.curve) for other in fellows) else None
        else:
            is_short = longest is not None and run.curve.steps[-1] < FULL_LENGTH * longest.curve.steps[-1]
            is_short = is_short and run.status.cause != Cause.TIME_LIMIT
            has_as_many = longest is not None and run.count == longest.count > 1
            yield "short" if is_short and not (has_as_many or run.profile.built_in or unfinished) else None


def _mean(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """With half its interval."""
    known = [value for value in values if value is not None]
    return (sum(known) / len(known), half_width(known)) if known else (None, None)


def _median_or_never(values: Iterable[float | None]) -> float | None:
    middle = median([math.inf if value is None else value for value in values] or [math.inf])
    return None if middle == math.inf else middle


def _span(runs: Sequence[_Run], sign: int) -> Range | None:
    """From the worst start to the best finish."""
    finite = [sign * values for run in runs if len(values := run.curve.values[np.isfinite(run.curve.values)])]
    return (sign * float(min(v[0] for v in finite)), sign * float(max(v[-1] for v in finite))) if finite else None


def _default_threshold(runs: Sequence[_Run], metric: str, sign: int) -> float | None:
    targets = [run.profile.target_return for run in runs if run.profile.target_return is not None]
    if targets and metric == RETURN and sign > 0:
        return min(targets)
    span = _span(runs, sign)
    return float(f"{span[0] + 0.9 * (span[1] - span[0]):.3g}") if span else None


def _on_common_steps(curves: Sequence[Curve], count: int) -> tuple[Any, Any]:
    """Steps, and each curve's values there. One that ended before the others counts at its last value."""
    first, last = max(curve.steps[0] for curve in curves), max(curve.steps[-1] for curve in curves)
    steps = np.unique(np.linspace(first, last, count).round())
    return steps, np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])


def _seed_curves(runs: Sequence[_Run]) -> list[Curve]:
    curves, runs = [], [run for run in runs if len(run.curve)]
    for own in indices(run.seed for run in runs).values():
        if len(own) == 1:
            curves.append(runs[own[0]].curve)
        else:
            steps, values = _on_common_steps([runs[index].curve for index in own], DRAWN_POINTS)
            curves.append(Curve(steps.astype(np.int64), np.zeros(len(steps)), values.mean(axis=0)))
    return curves


def _mean_curve(curves: Sequence[Curve]) -> list[tuple[float, float, float]]:
    if not curves:
        return []
    steps, values = _on_common_steps(curves, CURVE_POINTS)
    columns = zip(steps.tolist(), values.T.tolist(), strict=True)
    return [(step, sum(at) / len(at), half_width(at) or 0) for step, at in columns]


def _by_seed(results: Sequence[RunResult]) -> list[list[RunResult]]:
    """Those that count. A seed that was run again is still one seed, with the mean of its runs."""
    used = [result for result in results if not result.left_out]
    return [[used[index] for index in own] for own in indices((one.task, one.seed) for one in used).values()]


def _group(method: str, results: Sequence[RunResult], first: _Run, curves: Sequence[Curve]) -> Group:
    seeds, used = _by_seed(results), [result for result in results if not result.left_out]
    final_return, interval = _mean(_mean(one.final_return for one in own)[0] for own in seeds)
    final_value, value_interval = _mean(_mean(one.final_value for one in own)[0] for own in seeds)
    steps = [_median_or_never(one.steps_to_threshold for one in own) for own in seeds]
    names = dict.fromkeys(name for result in used for name in result.metrics)
    metrics = {name: _mean(_mean(one.metrics.get(name) for one in own)[0] for own in seeds)[0] for name in names}
    protocol, human_normalised = first.protocol(), None
    if protocol and final_return is not None and (scores := first.reference_scores()):
        human_normalised = Scale(None, *scores, "reference").apply(final_return)
    return Group(
        label=results[0].row,
        settings=results[0].settings,
        runs=[result.name for result in used],
        final_return=final_return,
        interval=interval,
        reached=sum(step is not None for step in steps),
        steps_to_threshold=_median_or_never(steps),
        seconds_to_threshold=_median_or_never(
            _median_or_never(one.seconds_to_threshold for one in own) for own in seeds
        ),
        curve=_mean_curve(curves),
        metrics={name: value or 0.0 for name, value in metrics.items()},
        task=results[0].task,
        method=method,
        threshold=results[0].threshold,
        final_value=final_value,
        value_interval=value_interval,
        human_normalised=human_normalised,
        protocol=protocol,
        seeds=len(seeds),
        left_out=[result.name for result in results if result.left_out],
        step=round(median(result.step for result in used)) if used else None,
    )


def _aggregate(label: str, results: Sequence[RunResult], scales: Sequence[Scale]) -> Aggregate:
    by_task, scale_of = defaultdict(list), {scale.task: scale for scale in scales}
    for own in _by_seed(results):
        if (score := _mean(one.final_value for one in own)[0]) is not None:
            by_task[own[0].task].append(scale_of[own[0].task].apply(score) if own[0].task in scale_of else score)
    if not (scores := list(by_task.values())):
        return Aggregate(label, [], 0, None, None)
    iqm, interval = aggregates.interquartile_mean(scores), aggregates.bootstrap_interval(scores)
    return Aggregate(label, list(by_task), sum(map(len, scores)), iqm, interval)


def _code_versions(runs: Sequence[_Run]) -> tuple[list[str], list[str]]:
    """For each run, the name of its code if its script ran in several versions, oldest first. Then words on those."""
    names, caveats = [""] * len(runs), []
    for script, own in indices(None if run.profile.built_in else run.status.task for run in runs).items():
        own = sorted((index for index in own if runs[index].settings["code"]), key=lambda i: runs[i].status.started)
        versions = list(indices(runs[index].settings["code"] for index in own).values())
        if len(versions) > 1:
            for number, members in enumerate(versions, 1):
                for member in members:
                    names[own[member]] = f"code v{number}"
            first, second = (runs[own[members[0]]].status.name for members in versions[:2])
            count = f"{script or 'The code'} ran in {len(versions)} versions, of which v1 is the oldest"
            caveats.append(f"{count}. `rlaunch diff {first} {second}` shows how v2 differs.")
    return names, caveats


def _method_labels(
    runs: Sequence[_Run], settings: Sequence[grouping.Settings], versions: Sequence[str], legend: Sequence[str]
) -> list[str]:
    """For each run, the name of its settings apart from the task."""
    members = list(indices(map(grouping.identity, settings)).values())
    firsts = [own[0] for own in members]
    profiles = [runs[index].status.profile for index in firsts]
    labels = grouping.labels([settings[index] for index in firsts], profiles, [versions[index] for index in firsts])
    if legend and (len(legend) != len(labels) or len(set(legend)) != len(labels)):
        raise UserError(f"--legend: give {len(labels)} different name(s), in this order: {'; '.join(labels)}.")
    by_run = {index: label for own, label in zip(members, legend or labels, strict=True) for index in own}
    return [by_run[index] for index in range(len(runs))]


def _state_notes(run: _Run, result: RunResult) -> Iterable[str]:
    if result.left_out == "short":
        yield f"{result.name} ended at step {run.step:,}, well before other seeds, and is in no mean."
    elif not run.is_finished:
        where = "is in no mean" if result.left_out else "counts at its last value"
        yield f"{result.name} is {result.state}, at step {run.status.step:,}, and {where}."
    yield from run.notes


def _caveats(results: Sequence[RunResult], groups: Sequence[Group], unfinished: bool) -> Iterable[str]:
    if count := sum(result.left_out not in (None, "no value") for result in results):
        yield f"{count} unfinished or short run(s) are in no figure; --unfinished counts them."
    elif unfinished:
        yield "Unfinished and short runs count at their last value."
    if any(group.seeds < len(group.runs) for group in groups):
        yield "A seed that was run again counts once, with the mean of its runs."


def compare(
    folders: Sequence[RunDir],
    threshold: float | None = None,
    metric: str = RETURN,
    *,
    task_key: str | None = None,
    ranges: Mapping[str, Range] | None = None,
    legend: Sequence[str] = (),
    minimize: bool | None = None,
    unfinished: bool = False,
) -> Comparison:
    """A run that cannot be read is named in `skipped`. By default `minimize` follows the runs' `metrics.minimize`."""
    if threshold is not None and not math.isfinite(threshold):
        raise UserError("--threshold: give a finite number, such as 18.")
    runs, skipped = _read_all(folders, metric)
    if minimize is None:
        asked = [run.profile.metrics for run in runs if run.profile.metrics]
        minimize = any(one.minimize and metric in (RETURN, one.tag) for one in asked)
    sign = -1 if minimize else 1
    tasks, untasked = zip(*(grouping.take_task(run.settings, task_key) for run in runs), strict=True)
    if task_key and not any(tasks):
        raise UserError(f"--task: no run has a setting, variable or option named '{task_key}'. Try --task vars.NAME.")
    versions, on_versions = _code_versions(runs)
    methods = _method_labels(runs, grouping.methods(untasked, tasks), versions, legend)
    rows, left_out = indices(zip(tasks, methods, strict=True)), dict[int, str | None]()
    for own in rows.values():
        left_out |= zip(own, _why_left_out([runs[index] for index in own], unfinished), strict=True)

    def counted(own: Sequence[int]) -> list[_Run]:
        """Where none counts yet, all are drawn."""
        return [runs[index] for index in own if not left_out[index]] or [runs[index] for index in own]

    on_task = {task: counted(own) for task, own in indices(tasks).items()}
    goals = {t: _default_threshold(own, metric, sign) if threshold is None else threshold for t, own in on_task.items()}
    results = []
    for index, (run, task, settings) in enumerate(zip(runs, tasks, differing([r.settings for r in runs]), strict=True)):
        status, value = run.status, run.final_return if metric == RETURN else run.final_value
        label = f"{task}: {methods[index]}" if task and len(on_task) > 1 else methods[index]
        step, seconds = run.first_crossing(goals[task], sign)
        results.append(RunResult(
            status.name, status.state, run.seed, run.step, status.seconds, run.final_return,
            step, seconds, settings, status.metrics,
            task, goals[task], value, run.curve.window, non_finite_name(run.final_return), label, left_out[index],
        ))  # fmt: skip
    scales = aggregates.choose_scales(
        {task: span for task, own in on_task.items() if (span := _span(own, sign))},
        {task: own[0].reference_scores() if metric == RETURN else None for task, own in on_task.items()},
        ranges or {},
    )
    curves = [_seed_curves(counted(own)) for own in rows.values()]
    groups = [
        _group(method, [results[index] for index in own], runs[own[0]], drawn)
        for ((_, method), own), drawn in zip(rows.items(), curves, strict=True)
    ]
    comparison = Comparison(
        threshold=goals[tasks[0]] if len(set(goals.values())) == 1 else None,
        runs=results,
        groups=groups,
        metric=metric,
        aggregates=[_aggregate(label, [results[i] for i in own], scales) for label, own in indices(methods).items()],
        scales=scales,
        skipped=skipped,
        notes=[note for run, result in zip(runs, results, strict=True) for note in _state_notes(run, result)],
        minimize=minimize,
        caveats=[*_caveats(results, groups, unfinished), *on_versions],
    )
    comparison.curves.extend(curves)
    return comparison
