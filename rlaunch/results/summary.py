"""What a comparison keeps of one run, which does not grow with a long curve."""

from dataclasses import dataclass

import numpy as np

from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.curves.arrangement import reach
from rlaunch.curves.reading import RETURN, Curves
from rlaunch.envs.families import built_in_family
from rlaunch.results import grouping
from rlaunch.results.aggregates import Range
from rlaunch.results.reading import Curve, means
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus, read_status

DRAWN_POINTS = 2000


@dataclass(frozen=True)
class Summary:
    status: RunStatus
    profile: Profile
    settings: grouping.Settings
    seed: int
    logged: list[str]
    curve: Curve  # thinned
    highs: Curve
    step: int
    final_return: float | None
    is_from_earlier_attempt: bool

    @property
    def final_value(self) -> float | None:
        return float(self.curve.values[-1]) if len(self.curve) else None

    def first_crossing(self, threshold: float | None) -> tuple[int, float] | tuple[None, None]:
        """The step and the seconds of training at which the mean first reached it."""
        at = len(self.highs) if threshold is None else int(np.searchsorted(self.highs.values, threshold))
        if at == len(self.highs):
            return None, None
        return int(self.highs.steps[at]), round(float(self.highs.seconds[at]), 3)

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


def summarise(run: RunDir, metric: str) -> Summary:
    status, profile = read_status(run), stored_profile(run)
    curves = Curves(run)
    curve, step, final = means(curves, metric), status.step, status.mean_return
    if not profile.built_in and len(returns := curve if metric == RETURN else means(curves, RETURN)):
        step, final = int(returns.steps[-1]), float(returns.values[-1])
    settings, seed = grouping.settings_of(run, profile)
    return Summary(
        status, profile, settings, seed, curves.names(), curve.thinned(DRAWN_POINTS), curve.record_highs(),
        step, final, reach(curves.arrangement().curve) != reach(curves.arrangement().latest),
    )  # fmt: skip
