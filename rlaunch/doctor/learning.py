"""Whether a built-in agent is learning: which checks its curve gets."""

import math
from collections.abc import Iterator, Sequence

from rlaunch.config.schema import Profile
from rlaunch.doctor import returns, training
from rlaunch.doctor.check import Check, ok
from rlaunch.doctor.evidence import Evidence
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

MIN_ROWS = 4
CURVE_ROWS = 400


def curve_checks(run: RunDir, profile: Profile) -> Iterator[Check]:
    """On a sample of the curve that ends in the progress which `status` shows."""
    rows = metrics.read_sample(run, CURVE_ROWS)
    if latest := run.progress.read():
        rows = [*(row for row in rows if row.step < latest.step), latest]
    return learning_checks(rows, profile, run.inherited_checkpoint.exists())


def learning_checks(rows: Sequence[Progress], profile: Profile, inherited: bool) -> Iterator[Check]:
    """`inherited` says that the run began with trained weights, so its first episodes were not random."""
    if non_finite := returns.non_finite_check(rows):
        yield non_finite
    if len(rows) < MIN_ROWS:
        yield ok("learning", "too early to judge")
        return
    evidence, can_judge_return = Evidence(rows), math.isfinite(rows[-1].mean_return or 0)
    if can_judge_return and not inherited:
        yield returns.agent_return_check(evidence, profile)
    yield from training.update_checks(evidence, profile, inherited or bool(returns.beats_start(evidence, profile)))
    yield from training.worker_checks(evidence)
