"""Whether a run is learning, judged from its curve."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check, ok, warn
from rlaunch.runs.records import Progress

MIN_ROWS = 4
COLLAPSED_ENTROPY_SHARE = 0.02
DIVERGED_VALUE_GROWTH = 1000
MAX_GRADIENT_AGE = 10
MAX_DROPPED_SHARE = 0.1
MIN_GOAL_SPREAD = 0.005
MIN_CPU_SHARE = 0.6


class Evidence:
    """Medians over the latest quarter of a run, so that a passing spike raises no alarm."""

    def __init__(self, rows: Sequence[Progress]) -> None:
        self.rows, self.latest = rows, rows[-1]
        self._recent = rows[-max(len(rows) // 4, 2) :]

    def recent(self, name: str) -> float | None:
        values = [row.scalars[name] for row in self._recent if name in row.scalars]
        return median(values) if values else None

    def recent_return(self) -> float | None:
        values = [row.mean_return for row in self._recent if row.mean_return is not None]
        return fmean(values) if values else None

    def recent_episodes(self, window: int) -> int:
        """How many episodes `recent_return` rests on: the rows' windows may overlap or leave gaps."""
        return min(len(self._recent) * window, window + self.latest.episodes - self._recent[0].episodes)


def _beats_start(evidence: Evidence, profile: Profile) -> bool | None:
    """Whether the return is clearly above that of the first episodes, which were all but random."""
    start, now = evidence.latest.scalars.get("first_return"), evidence.recent_return()
    if start is None or now is None:
        return None
    deviation, window = evidence.latest.scalars["first_return_deviation"], profile.return_window
    noise = deviation * math.sqrt(1 / window + 1 / evidence.recent_episodes(window))
    return now > start + 3 * noise + 0.02 * abs(start)


def _return_check(evidence: Evidence, profile: Profile) -> Check:
    step, beats = evidence.latest.step, _beats_start(evidence, profile)
    if beats is None:
        detail = f"only {evidence.latest.episodes} episodes have ended in {step:,} steps, too few to judge"
        if evidence.latest.episodes == 0 and step >= profile.patience_steps:
            return warn("return", detail, "rlaunch up PROFILE --set env.max_steps=1000  # so that episodes end")
        return ok("return", detail)
    levels = f"{evidence.recent_return():.2f} lately, against {evidence.latest.scalars['first_return']:.2f}"
    detail = f"{levels} for the random policy that it began with, after {step:,} steps"
    if beats:
        return ok("return", detail)
    if step < profile.patience_steps:
        return ok("return", f"{detail}; too early to judge before {profile.patience_steps:,}")
    fix = "rlaunch sweep PROFILE --grid optimizer.learning_rate=3e-4,1e-3,3e-3  # and check the rewards"
    return warn("return", f"flat: {detail}", fix)


def _training_checks(evidence: Evidence, profile: Profile, improved: bool) -> Iterator[Check]:
    slower = f"rlaunch up PROFILE --set optimizer.learning_rate={profile.optimizer.learning_rate / 10:g}"
    if (entropy := evidence.recent("entropy")) is not None:
        most = evidence.latest.scalars["max_entropy"]
        detail = f"{entropy:.3f} of at most {most:.3f}"
        if entropy < COLLAPSED_ENTROPY_SHARE * most and not improved:
            yield warn("entropy", f"collapsed to {detail}: it stopped exploring before it learned", slower)
        else:
            yield ok("entropy", detail)
    if (loss := evidence.recent("value_loss")) is not None:
        first = next(row.scalars["value_loss"] for row in evidence.rows if "value_loss" in row.scalars)
        agent = profile.agent
        # With clipped rewards no return is larger than this, so a sound critic cannot err by more.
        bound = agent.reward_scale / (1 - agent.gamma) if agent.clip_rewards and agent.gamma < 1 else None
        if agent.name == "ppo" and agent.ppo.scale_rewards:
            bound = None
        if loss > bound**2 if bound else loss > DIVERGED_VALUE_GROWTH * max(first, 1):
            limit = f", where no return exceeds {bound:.3g}" if bound else ""
            yield warn("value loss", f"diverging: {loss:.3g} lately, from {first:.3g} at first{limit}", slower)
        else:
            yield ok("value loss", f"{loss:.3g} lately, from {first:.3g} at first")
    if (share := evidence.recent("non_finite_share")) and share > 0.01:
        yield warn("gradients", f"{share:.0%} are NaN or infinite, and are dropped", slower)
    if (spread := evidence.recent("goal_spread")) is not None:
        detail = f"their spread is {spread:.4f}, where 0 is one fixed goal and 1 is every direction"
        if spread < MIN_GOAL_SPREAD and evidence.latest.step >= profile.patience_steps / 10:
            fix = "rlaunch up PROFILE --set agent.feudal.manager_weight=1 --set agent.feudal.goal_size=64"
            yield warn("goals", f"constant, which leaves a plain A3C: {detail}", fix)
        else:
            yield ok("goals", detail)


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
            yield warn("worker cpu", f"starved: {detail}. Other programs take the rest, or the game sleeps", fix)
        else:
            yield ok("worker cpu", detail)


def learning_checks(rows: Sequence[Progress], profile: Profile, inherited: bool) -> Iterator[Check]:
    """`inherited` says that the run began with trained weights, so its first episodes were not random."""
    if len(rows) < MIN_ROWS:
        yield ok("learning", "too early to judge")
        return
    evidence = Evidence(rows)
    if profile.built_in:
        if not inherited:
            yield _return_check(evidence, profile)
        yield from _training_checks(evidence, profile, inherited or bool(_beats_start(evidence, profile)))
        yield from _worker_checks(evidence)
        return
    early = [row.mean_return or 0 for row in rows[: max(len(rows) // 10, 2)]]
    detail = (
        f"{evidence.recent_return():.2f} lately, against {fmean(early):.2f} at first, after {rows[-1].step:,} steps"
    )
    if rows[-1].step >= profile.patience_steps and (evidence.recent_return() or 0) <= max(early):
        yield warn("return", f"flat: {detail}", "rlaunch logs RUN  # and check the script's settings and rewards")
    else:
        yield ok("return", detail)
