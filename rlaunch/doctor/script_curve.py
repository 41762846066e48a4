"""Checks of what a user's own script has logged."""

import math
import os
from collections.abc import Iterator
from statistics import fmean

from rlaunch.common.errors import suggest
from rlaunch.config.schema import Profile
from rlaunch.curves.arrangement import arrange, reach
from rlaunch.curves.store import Index, Store
from rlaunch.doctor.check import Check, ok, warn
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

MIN_POINTS = 4
MAX_LISTED = 12
LOGS = "rlaunch logs RUN  # and check the script's settings and rewards"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def missing_return(profile: Profile, index: Index) -> str | None:
    """Why the run has no return, with what was found in its place. None if it has one."""
    tags, asked = sorted(index.by_tag()), profile.metrics
    if index.return_tag in tags:
        return None
    if asked and asked.pattern:
        return f"no printed line has matched metrics.pattern, {asked.pattern}"
    wanted = f"'{asked.tag}'" if asked and asked.tag else "a return under any of the usual tags"
    folders = sorted({os.path.dirname(path) or "." for path in index.sources})
    if not folders:
        return f"the script has not written {wanted}: no TensorBoard event file of this run was found"
    found = f"only {_listed(tags)}" if tags else "nor any other scalar"
    hint = suggest(asked.tag, tags) if asked and asked.tag and tags else ""
    hint = f". {hint}" if hint.startswith("Did") else ""
    return f"the script has not written {wanted}, {found}, in {_listed(folders)} of the run's directory{hint}"


def _source_checks(profile: Profile, index: Index, has_ended: bool) -> Iterator[Check]:
    if index.problem:
        yield warn("metrics", index.problem, "rlaunch status RUN  # logs/_keeper.log in its directory has more")
    if missing := missing_return(profile, index):
        if index.series or (profile.metrics and has_ended):
            key = "pattern=REGEX" if profile.metrics and profile.metrics.pattern else "tag=TAG"
            yield warn("metrics", missing, f"rlaunch up PROFILE --set metrics.{key}  # `resume` takes it too")
        elif profile.metrics:
            yield ok("metrics", f"so far, {missing}")
        return
    series = index.by_tag()[index.return_tag or ""]
    how = f"the mean of the last {index.window} values" if index.window > 1 else "the latest value"
    yield ok("metrics", f"the return is {how} of '{index.return_tag}'")
    arrangement = arrange(series, index.restarts)
    if arrangement.curve is not arrangement.latest:
        now, before = reach(arrangement.latest), reach(arrangement.curve)
        detail = f"the script started again and is at step {now:,}, so the curve is still its earlier one to {before:,}"
        yield warn("restart", detail, "rlaunch logs RUN  # and check that the script loads its checkpoint")


def _non_finite_checks(index: Index) -> Iterator[Check]:
    by_tag = index.by_tag()
    parts = arrange(by_tag.pop(index.return_tag or "", []), index.restarts).latest
    steps = [
        step + part.shift
        for part in parts
        if (step := part.series.first_non_finite_step) is not None and step + part.shift <= part.limit
    ]
    if steps:
        count = sum(part.series.non_finite for part in parts)
        yield warn(
            "nan", f"the return is NaN or infinite in {count:,} logged value(s), first at step {min(steps):,}", LOGS
        )
    if lost := [tag for tag, series in by_tag.items() if max(series, key=lambda one: one.last_time).latest is None]:
        yield warn("scalars", f"the latest value is NaN or infinite for {_listed(lost)}", LOGS)


def _return_checks(run: RunDir, profile: Profile, latest: Progress) -> Iterator[Check]:
    if latest.mean_return is None or not math.isfinite(latest.mean_return):
        return
    returns = [value for _, value in metrics.return_curve(run) if math.isfinite(value)]
    if len(returns) < MIN_POINTS:
        yield ok("learning", "too early to judge")
        return
    early = returns[: max(len(returns) // 10, 2)]
    detail = f"{latest.mean_return:.2f} lately, against {fmean(early):.2f} at first, after {latest.step:,} steps"
    if latest.step >= profile.patience_steps and latest.mean_return <= max(early):
        yield warn("return", f"flat: {detail}", LOGS)
    else:
        yield ok("return", detail)


def script_curve_checks(run: RunDir, profile: Profile, has_ended: bool) -> Iterator[Check]:
    index, latest = Store(run).read_index(), run.progress.read() or Progress()
    if index or not latest.scalars:
        yield from _source_checks(profile, index or Index(), has_ended)
        yield from _non_finite_checks(index or Index())
    elif (tag := run.manifest().return_tag) and tag not in latest.scalars:  # a run from before the store
        detail = f"the script has not written '{tag}', only {_listed(sorted(latest.scalars))}"
        yield warn("metrics", detail, "rlaunch up PROFILE --set metrics.tag=TAG")
    yield from _return_checks(run, profile, latest)
