"""Whether a run learns, judged from its curves. "Lately" is the latest mean return, which `status` shows."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import fmean, median

from rlaunch.algos.checks import findings, largest_return
from rlaunch.common.errors import RunError, some
from rlaunch.config.schema import Profile
from rlaunch.curves.arrangement import reach
from rlaunch.curves.reading import Curves, missing_return, shared_logs
from rlaunch.doctor.check import Check, ok, warn
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

MIN_ROWS = 4
CURVE_ROWS = 400
COLLAPSED_ENTROPY_SHARE = 0.02
DIVERGED_VALUE_GROWTH = 1000
DIVERGED_ERROR_IN_RETURNS = 10
MAX_NON_FINITE_SHARE = 0.01
MAX_GRADIENT_AGE = 10
MAX_DROPPED_SHARE = 0.1
MIN_CPU_SHARE = 0.6
LOGS = "rlaunch logs RUN  # and check the script's settings and rewards"
# In these, NaN means that training has broken. A ratio such as the explained variance is often NaN in a sound run.
_MUST_BE_FINITE = re.compile(r"loss|grad|entropy|norm|error|weight|value|(?<![a-z])(kl|q)f?(?![a-z])", re.IGNORECASE)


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


def _non_finite_check(rows: Sequence[Progress]) -> Check | None:
    bad = [row for row in rows if row.mean_return is not None and not math.isfinite(row.mean_return)]
    if not bad:
        return None
    span = f"at step {bad[0].step:,}" if len(bad) == 1 else f"between steps {bad[0].step:,} and {bad[-1].step:,}"
    detail = f"the return {'is' if bad[-1] is rows[-1] else 'was'} NaN or infinite {span}"
    return warn("nan", detail, "rlaunch logs RUN  # and check the environment's rewards and the learning rate")


def _change_from_start(evidence: Evidence, profile: Profile) -> int | None:
    """1 or -1 if the return is clearly above or below that of the first episodes, which were all but random, else 0."""
    latest, window = evidence.latest, profile.return_window
    start, now, quarter = latest.scalars.get("first_return"), latest.mean_return, evidence.recent_return()
    if start is None or now is None or quarter is None:
        return None
    # A fall needs less evidence than a rise, since "ok" is the worse mistake.
    sign, errors = (1, 3) if now > start else (-1, 2)

    def is_clear(mean: float, episodes: int) -> bool:
        noise = latest.scalars["first_return_deviation"] * math.sqrt(1 / window + 1 / episodes)
        return sign * (mean - start) > errors * noise + 0.02 * abs(start)

    # The latest quarter has more episodes, and so can show a smaller change, as long as that has not been undone.
    has_held = now != start and is_clear(quarter, evidence.recent_episodes(window))
    return sign if has_held or is_clear(now, window) else 0


def _agent_return_check(evidence: Evidence, profile: Profile, has_ended: bool) -> Check:
    latest, change = evidence.latest, _change_from_start(evidence, profile)
    if change is None:
        detail = f"only {latest.episodes} episodes have ended in {latest.step:,} steps, too few to judge"
        if latest.episodes == 0 and latest.step >= profile.patience_steps:
            return warn("return", detail, "rlaunch up PROFILE --set env.max_steps=1000  # so that episodes end")
        return ok("return", detail)
    levels = f"{latest.mean_return:.2f} lately, against {latest.scalars['first_return']:.2f}"
    detail = f"{levels} for the random policy that it began with, after {latest.step:,} steps"
    if change > 0:
        return ok("return", detail)
    rate = f"rlaunch up PROFILE --set optimizer.learning_rate={profile.optimizer.learning_rate / 3:.2g}"
    if change < 0:
        return warn("return", f"worse than random: {detail}", f"{rate}  # and check what the rewards pay for")
    if latest.step >= profile.patience_steps:
        return warn("return", f"flat: {detail}", f"{rate}  # or a higher rate, and check the rewards")
    is_at_target = profile.target_return is not None and (latest.mean_return or 0) >= profile.target_return
    if has_ended and not is_at_target:
        more = f"rlaunch resume RUN --steps {max(profile.patience_steps, profile.steps or 0)}"
        return warn("return", f"no better than random yet: {detail}", more)
    return ok("return", f"{detail}; too early to judge before {profile.patience_steps:,}")


def _update_checks(evidence: Evidence, profile: Profile, improved: bool) -> Iterator[Check]:
    slower = f"rlaunch up PROFILE --set optimizer.learning_rate={profile.optimizer.learning_rate / 10:g}"
    entropy, most = evidence.recent("entropy"), evidence.recent("max_entropy")
    if entropy is not None and most:  # continuous actions have no largest entropy
        detail = f"{entropy:.3f} of at most {most:.3f}"
        if entropy < COLLAPSED_ENTROPY_SHARE * most and not improved:
            yield warn("entropy", f"collapsed to {detail}: it stopped exploring before it learned", slower)
        else:
            yield ok("entropy", detail)
    if (loss := evidence.recent("value_loss")) is not None:
        first = next(row.scalars["value_loss"] for row in evidence.rows if "value_loss" in row.scalars)
        bound = largest_return(profile)  # a sound critic cannot err by more
        # Or else the returns show the size of the values, unless wrappers give the agent other rewards.
        returns = [abs(row.mean_return) for row in evidence.rows if row.mean_return and math.isfinite(row.mean_return)]
        is_known = returns and not (profile.env and profile.env.wrappers)
        if bound:
            allowed = bound**2
        elif is_known:
            allowed = (DIVERGED_ERROR_IN_RETURNS * max(max(returns) * profile.agent.reward_scale, 1)) ** 2
        else:
            allowed = DIVERGED_VALUE_GROWTH * max(first, 1)
        if loss > allowed:
            limit = f", where no return exceeds {bound:.3g}" if bound else ""
            yield warn("value loss", f"diverging: {loss:.3g} lately, from {first:.3g} at first{limit}", slower)
        else:
            yield ok("value loss", f"{loss:.3g} lately, from {first:.3g} at first")
    if (share := evidence.recent("non_finite_share")) and share > MAX_NON_FINITE_SHARE:
        yield warn("gradients", f"{share:.0%} are NaN or infinite, and are dropped", slower)
    for name, detail, fix in findings(profile, evidence.latest.step, evidence.recent):
        yield warn(name, detail, fix) if fix else ok(name, detail)


def _worker_checks(evidence: Evidence) -> Iterator[Check]:
    age, dropped = evidence.recent("gradient_age") or 0, evidence.recent("stale_share") or 0
    detail = f"a gradient is {age:.1f} updates old when it arrives, and {dropped:.0%} are dropped as too old"
    if age > MAX_GRADIENT_AGE or dropped > MAX_DROPPED_SHARE:
        yield warn("gradient age", f"too stale: {detail}", "rlaunch up PROFILE --set server.rollouts_in_flight=4")
    elif evidence.recent("gradient_age") is not None:
        yield ok("gradient age", detail)
    if (share := evidence.recent("cpu_share")) is not None:
        detail = f"a worker at work gets {share:.0%} of a core"
        if share < MIN_CPU_SHARE:
            fix = "htop  # see what else runs, then use other --cpus or fewer --workers"
            yield warn("worker cpu", f"starved: {detail}. Other programs take the rest, or the environment sleeps", fix)
        else:
            yield ok("worker cpu", detail)


def learning_checks(
    rows: Sequence[Progress], profile: Profile, inherited: bool, has_ended: bool = False
) -> Iterator[Check]:
    """`inherited` says that the run began with trained weights, so its first episodes were not random."""
    if non_finite := _non_finite_check(rows):
        yield non_finite
    evidence = Evidence(rows) if rows else None
    change = evidence and _change_from_start(evidence, profile)
    if evidence is None or (len(rows) < MIN_ROWS and change is None):
        yield ok("learning", "too early to judge")
        return
    if math.isfinite(evidence.latest.mean_return or 0) and not inherited:
        yield _agent_return_check(evidence, profile, has_ended)
    if len(rows) >= MIN_ROWS:
        yield from _update_checks(evidence, profile, improved=inherited or change == 1)
        yield from _worker_checks(evidence)


def curve_checks(run: RunDir, profile: Profile, has_ended: bool = False) -> Iterator[Check]:
    """Of a built-in agent, on a sample of the curve that ends in the progress which `status` shows."""
    rows = Curves(run).rows(CURVE_ROWS)
    if latest := run.progress.read():
        rows = [*(row for row in rows if row.step < latest.step), latest]
    return learning_checks(rows, profile, run.inherited_checkpoint.exists(), has_ended)


def _source_checks(profile: Profile, curves: Curves, has_ended: bool) -> Iterator[Check]:
    index = curves.index
    if index.problem:
        yield warn("metrics", index.problem, "rlaunch status RUN  # logs/_keeper.log in its directory has more")
    if missing := missing_return(curves, profile.metrics):
        why, flag = missing
        if index.series or any(source.table for source in index.sources.values()) or (profile.metrics and has_ended):
            yield warn("metrics", why, f"rlaunch curves RUN {flag}")
        elif shared_logs(curves):
            yield warn("metrics", why, "rlaunch rerun RUN  # when no other run writes there")
        elif profile.metrics:
            yield ok("metrics", f"so far, {why}")
        return
    how = f"the mean of the last {index.window} values" if index.window > 1 else "the latest value"
    yield ok("metrics", f"the return is {how} of '{index.return_tag}'")
    arrangement = curves.arrangement()
    if arrangement.curve is not arrangement.latest:
        now, before = reach(arrangement.latest), reach(arrangement.curve)
        detail = f"the script started again and is at step {now:,}, so the curve is still its earlier one to {before:,}"
        yield warn("restart", detail, "rlaunch logs RUN  # and check that the script loads its checkpoint")


def _script_nan_checks(curves: Curves) -> Iterator[Check]:
    parts, finite = curves.arrangement().latest, curves.latest()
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
    others = (name for name in curves.series if name not in finite and name != curves.index.return_tag)
    if lost := [name for name in others if _MUST_BE_FINITE.search(name)]:
        yield warn("scalars", f"the latest value is NaN or infinite for {some(lost)}", LOGS)


def _script_return_checks(curves: Curves, profile: Profile, latest: Progress) -> Iterator[Check]:
    if latest.mean_return is None or not math.isfinite(latest.mean_return):
        return
    returns = [value for _, value in curves.sample() if math.isfinite(value)]
    if len(returns) < MIN_ROWS:
        yield ok("learning", "too early to judge")
        return
    early = returns[: max(len(returns) // 10, 2)]
    detail = f"{latest.mean_return:.2f} lately, against {fmean(early):.2f} at first, after {latest.step:,} steps"
    sign = -1 if profile.metrics and profile.metrics.minimize else 1
    gain, late = sign * (latest.mean_return - fmean(early)), returns[-max(len(returns) // 4, 1) :]
    # The usual bend between three points measures the noise, and is blind to a steady trend.
    noise = median(abs(b - a) for a, b in pairwise(b - a for a, b in pairwise(returns)))
    bar = 2 * noise + 0.02 * abs(fmean(early))
    if gain < 0 and sign * (fmean(late) - fmean(early)) < -bar:
        yield warn("return", f"worse than at first: {detail}", LOGS)
    elif latest.step >= profile.patience_steps and sign * latest.mean_return <= max(sign * value for value in early):
        yield warn("return", f"flat: {detail}", LOGS)
    else:
        yield ok("return", detail)


def script_curve_checks(run: RunDir, profile: Profile, has_ended: bool) -> Iterator[Check]:
    """Of what a user's own script has logged."""
    curves = Curves(run)
    yield from _source_checks(profile, curves, has_ended)
    yield from _script_nan_checks(curves)
    with suppress(RunError):  # damaged points, which the index's problem names
        yield from _script_return_checks(curves, profile, run.progress.read() or Progress())
