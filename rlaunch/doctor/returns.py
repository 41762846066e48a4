"""Whether a run's return has risen. "Lately" is the latest mean return, which is the one that `status` shows."""

import math
from collections.abc import Sequence

from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check, ok, warn
from rlaunch.doctor.evidence import Evidence
from rlaunch.runs.records import Progress


def non_finite_check(rows: Sequence[Progress]) -> Check | None:
    bad = [row for row in rows if row.mean_return is not None and not math.isfinite(row.mean_return)]
    if not bad:
        return None
    span = f"at step {bad[0].step:,}" if len(bad) == 1 else f"between steps {bad[0].step:,} and {bad[-1].step:,}"
    detail = f"the return {'is' if bad[-1] is rows[-1] else 'was'} NaN or infinite {span}"
    return warn("nan", detail, "rlaunch logs RUN  # and check the environment's rewards and the learning rate")


def beats_start(evidence: Evidence, profile: Profile) -> bool | None:
    """Whether the return is clearly above that of the first episodes, which were all but random."""
    latest, window = evidence.latest, profile.return_window
    start, now, quarter = latest.scalars.get("first_return"), latest.mean_return, evidence.recent_return()
    if start is None or now is None or quarter is None:
        return None

    def is_clearly_above(mean: float, episodes: int) -> bool:
        noise = latest.scalars["first_return_deviation"] * math.sqrt(1 / window + 1 / episodes)
        return mean > start + 3 * noise + 0.02 * abs(start)

    # The latest quarter has more episodes, and so can show a smaller rise, as long as that has not been lost again.
    held_a_rise = now > start and is_clearly_above(quarter, evidence.recent_episodes(window))
    return held_a_rise or is_clearly_above(now, window)


def agent_return_check(evidence: Evidence, profile: Profile) -> Check:
    latest, beats = evidence.latest, beats_start(evidence, profile)
    if beats is None:
        detail = f"only {latest.episodes} episodes have ended in {latest.step:,} steps, too few to judge"
        if latest.episodes == 0 and latest.step >= profile.patience_steps:
            return warn("return", detail, "rlaunch up PROFILE --set env.max_steps=1000  # so that episodes end")
        return ok("return", detail)
    levels = f"{latest.mean_return:.2f} lately, against {latest.scalars['first_return']:.2f}"
    detail = f"{levels} for the random policy that it began with, after {latest.step:,} steps"
    if beats:
        return ok("return", detail)
    if latest.step < profile.patience_steps:
        return ok("return", f"{detail}; too early to judge before {profile.patience_steps:,}")
    fix = "rlaunch sweep PROFILE --grid optimizer.learning_rate=3e-4,1e-3,3e-3  # and check the rewards"
    return warn("return", f"flat: {detail}", fix)
