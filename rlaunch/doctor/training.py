"""Whether an agent's updates are healthy, judged from the scalars that its loop logs."""

from collections.abc import Iterator

from rlaunch.algos.algorithms import algorithm_of
from rlaunch.config.schema import Profile
from rlaunch.doctor.check import Check, ok, warn
from rlaunch.doctor.evidence import Evidence

COLLAPSED_ENTROPY_SHARE = 0.02
DIVERGED_VALUE_GROWTH = 1000
MAX_NON_FINITE_SHARE = 0.01
MAX_GRADIENT_AGE = 10
MAX_DROPPED_SHARE = 0.1
MIN_CPU_SHARE = 0.6


def update_checks(evidence: Evidence, profile: Profile, improved: bool) -> Iterator[Check]:
    algorithm = algorithm_of(profile.agent)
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
        bound = algorithm.largest_return(profile)  # a sound critic cannot err by more
        if loss > bound**2 if bound else loss > DIVERGED_VALUE_GROWTH * max(first, 1):
            limit = f", where no return exceeds {bound:.3g}" if bound else ""
            yield warn("value loss", f"diverging: {loss:.3g} lately, from {first:.3g} at first{limit}", slower)
        else:
            yield ok("value loss", f"{loss:.3g} lately, from {first:.3g} at first")
    if (share := evidence.recent("non_finite_share")) and share > MAX_NON_FINITE_SHARE:
        yield warn("gradients", f"{share:.0%} are NaN or infinite, and are dropped", slower)
    for name, detail, fix in algorithm.findings(profile, evidence.latest.step, evidence.recent):
        yield warn(name, detail, fix) if fix else ok(name, detail)


def worker_checks(evidence: Evidence) -> Iterator[Check]:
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
