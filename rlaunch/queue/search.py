"""A search: its distributions, how the next trial is drawn, and which trials are stopped early.

All that is known lies in the sweep's record of trials, which Optuna is shown afresh for each draw. So a search needs no
database, which a shared file system could not hold safely, and it goes on wherever it was killed.
"""

import bisect
import importlib.util
import itertools
import math
import random
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, cast

from msgspec import Struct

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import load

SEARCH_FORMAT = 1
RETURN = "return"
SHAPES = ("loguniform", "uniform", "int", "logint", "choice")
RANDOM_TRIALS = 10
# Successive halving: a trial goes past each of these eighths of its steps only if it is in the better half.
JUDGED_AT_EIGHTHS = (1, 2, 4)
# With fewer trials at that point to compare with, being behind says little.
MIN_RIVALS = 2
QUANTILES = 10_000

Shape = Literal["loguniform", "uniform", "int", "logint", "choice", "normal", "lognormal", "beta"]
Sampler = Literal["tpe", "random", "grid"]
Value = float | int | str
Curve = Sequence[tuple[int, float]]


class Distribution(Struct, frozen=True, omit_defaults=True):
    """For a normal one, `low` and `high` are the mean and deviation, and for beta its two parameters."""

    shape: Shape
    low: float = 0
    high: float = 0
    choices: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    step: float | int | None = None  # what is drawn is rounded to a multiple of this

    def __str__(self) -> str:
        listed = ",".join(self.choices) if self.choices else f"{self.low:g},{self.high:g}"
        return f"{self.shape}({listed})" + (f" in steps of {self.step:g}" if self.step else "")

    @property
    def is_whole(self) -> bool:
        return self.shape in ("int", "logint")

    def all_values(self) -> Sequence[Value] | None:
        """None where they cannot be counted."""
        return range(int(self.low), int(self.high) + 1) if self.is_whole else self.choices or None

    def examples(self) -> Sequence[Value]:
        """Values that show whether the key takes what will be drawn: the bounds, and an uneven one between them."""
        if self.is_whole:
            return [int(self.low), int(self.high)]
        return self.choices or [self.low, self.high, self.low + (self.high - self.low) / math.pi]


class Search(Struct, frozen=True, kw_only=True):
    space: dict[str, Distribution]
    trials: int
    prune: bool = False
    sampler: Sampler = "tpe"
    metric: str = RETURN
    minimize: bool = False
    bands: tuple[int, ...] = ()  # if given, trials are judged after these counts of logged values, as in Hyperband
    eta: float = 2  # about one trial in this many goes on
    target: float | None = None  # no trial is drawn once one has reached it

    @property
    def sign(self) -> int:
        """Times this, the best value is the lowest."""
        return 1 if self.minimize else -1

    def size(self) -> float:
        """How many different trials there can be."""
        return math.prod(len(one.all_values() or ()) or math.inf for one in self.space.values())


class Trial(Struct, kw_only=True):
    """An open trial is one that has been drawn and has no result yet."""

    drawn: dict[str, Value]
    state: Literal["open", "finished", "pruned", "failed"] = "open"
    value: float | None = None
    step: int = 0
    reason: str | None = None
    reports: dict[str, float] = {}  # its values where it was judged, by eighths of a whole trial or by band
    is_behind: bool = False


class Trials(Struct, kw_only=True):
    format: int = SEARCH_FORMAT
    trials: list[Trial] = []
    full_steps: int | None = None  # without --steps, the first trial to finish shows how long a whole one is


# What was typed


def takes_text(key: str) -> bool:
    return key.casefold().startswith("vars.") or "environ" in key.casefold().split(".")


def split_values(key: str, text: str) -> list[str]:
    """At the commas, except one that is in brackets or quotes, or after a backslash. Only text can be empty."""
    values, value, depth = list[str](), "", 0
    is_balanced = all(text.count(left) == text.count(right) for left, right in ("[]", "{}", "()"))
    for token in re.findall(r"""\\,|(?<!\w)(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += is_balanced * ((token in ("[", "{", "(")) - (token in ("]", "}", ")")))
        if token == "," and depth <= 0:
            values, value = [*values, value.strip()], ""
        else:
            value += "," if token == "\\," else token
    values.append(value.strip())
    return list(dict.fromkeys(values if takes_text(key) and any(values) else filter(None, values)))


def checked(distribution: Distribution, where: str) -> Distribution:
    shape, low, high = distribution.shape, distribution.low, distribution.high
    if not (math.isfinite(high - low) and low < high):
        raise UserError(f"{where}: the bounds must be finite, with the lower one first.")
    if shape.startswith("log") and low <= 0:
        raise UserError(f"{where}: {shape} needs bounds above 0. Use {shape[3:]} for a range that holds 0.")
    if distribution.is_whole and not (low.is_integer() and high.is_integer() and max(-low, high) < 2**53):
        raise UserError(f"{where}: {shape} takes whole numbers. Use uniform or loguniform for others.")
    return distribution


def parse_distribution(key: str, text: str) -> Distribution:
    if not (match := re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text, re.DOTALL)):
        raise UserError(
            f"--search takes KEY=DISTRIBUTION, such as 'vars.lr=loguniform(1e-4,1e-2)'. Got '{f'{key}={text}'[:80]}'."
        )
    if (shape := match[1].casefold()) not in SHAPES:
        raise UserError(f"--search {key}: there is no distribution '{match[1]}'. {suggest(shape, SHAPES)}")
    if shape == "choice":
        if not (choices := split_values(key, match[2])):
            raise UserError(f"--search {key}: choice needs values, as in choice(64,128).")
        return Distribution("choice", choices=tuple(choices))
    try:
        low, high = map(float, match[2].split(","))
    except ValueError:
        raise UserError(f"--search {key}: {shape} takes two numbers, as in {shape}(1,8).") from None
    return checked(Distribution(cast(Shape, shape), low, high), f"--search {key}")


def as_settings(drawn: Mapping[str, Value]) -> dict[str, str]:
    """Each value as the run gets it. Six digits keep commands and tables readable."""
    return {key: f"{value:.6g}" if isinstance(value, float) else str(value) for key, value in drawn.items()}


def as_overrides(drawn: Mapping[str, Value], flag: str = "--search") -> list[load.Override]:
    return [load.parse_assignment(f"{key}={text}", flag) for key, text in as_settings(drawn).items()]


# Drawing


def require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise UserError(f"A search needs Optuna. Install it: {shlex.quote(sys.executable)} -m pip install optuna")


@cache
def _quantiles(one: Distribution) -> list[Any]:
    """Optuna has only flat distributions. Of any other it draws a place in this sorted sample."""
    chance = random.Random(0)
    if one.weights:
        return sorted(chance.choices(one.choices, one.weights, k=QUANTILES))
    sample = {"normal": chance.normalvariate, "lognormal": chance.lognormvariate, "beta": chance.betavariate}
    return sorted(sample[one.shape](one.low, one.high) for _ in range(QUANTILES)) if one.shape in sample else []


def _from_optuna(one: Distribution, param: Any) -> Value:
    value = _quantiles(one)[param] if _quantiles(one) else param
    return cast(Value, round(value / one.step) * one.step if one.step else value)


def _to_optuna(one: Distribution, value: Any) -> Value:
    if _quantiles(one):
        return min(bisect.bisect_left(_quantiles(one), value), QUANTILES - 1)
    return cast(Value, min(max(value, one.low), one.high) if one.step else value)


def _candidates(search: Search, trials: Sequence[Trial], seed: int) -> Iterator[dict[str, Value]]:
    """Draws for the next trial, the most promising first."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import TrialState, create_trial

    def flat(one: Distribution) -> BaseDistribution:
        if _quantiles(one):
            return IntDistribution(0, QUANTILES - 1)
        if one.choices:
            return CategoricalDistribution(one.choices)
        is_log = one.shape.startswith("log")
        return (
            IntDistribution(int(one.low), int(one.high), is_log)
            if one.is_whole
            else FloatDistribution(one.low, one.high, is_log)
        )

    def known(trial: Trial) -> optuna.trial.FrozenTrial:
        """TPE ignores a failed trial, and would go on exploring where it lies. As one pruned at once, it ranks last."""
        params = {key: _to_optuna(one, trial.drawn[key]) for key, one in search.space.items()}
        if trial.state == "finished":
            return create_trial(params=params, distributions=space, value=trial.value)
        reports = {int(point): value for point, value in trial.reports.items() if trial.state == "pruned"}
        return create_trial(state=TrialState.PRUNED, params=params, distributions=space, intermediate_values=reports)

    def ask(sampler: optuna.samplers.BaseSampler, shown: Sequence[Trial]) -> dict[str, Value]:
        study = optuna.create_study(direction="minimize" if search.minimize else "maximize", sampler=sampler)
        study.add_trials(map(known, shown))
        return {key: _from_optuna(search.space[key], param) for key, param in study.ask(space).params.items()}

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", module="optuna|rlaunch.queue.search")
    space = {key: flat(one) for key, one in search.space.items()}
    valued = [trial for trial in trials if trial.state in ("finished", "pruned")]
    if search.sampler == "tpe" and valued and sum(trial.state != "open" for trial in trials) >= RANDOM_TRIALS:
        # Open trials count as bad too, so that those which run at once spread out. TPE takes the best tenth of all for
        # good, so there must not be too many of either.
        bad = [trial for trial in trials if trial.state in ("failed", "open")]
        tpe = optuna.samplers.TPESampler(seed=seed, multivariate=True, n_startup_trials=0)
        for _ in range(8):
            yield (drawn := ask(tpe, [*valued, *bad[-9 * len(valued) :]]))
            bad.append(Trial(drawn=drawn))
    chance = optuna.samplers.RandomSampler(seed)
    yield from (ask(chance, []) for _ in range(100))


def every_setting(search: Search) -> Iterator[dict[str, Value]]:
    """In the order of a grid. There are none where they cannot be counted."""
    axes = (itertools.islice(one.all_values() or (), QUANTILES + 1) for one in search.space.values())
    return (dict(zip(search.space, values, strict=True)) for values in itertools.product(*axes))


def draw(search: Search, trials: Sequence[Trial], seed: int) -> Trial:
    """A setting that no trial has had, if there is one. Each draw has its own seed, so a kill changes none."""
    tried = {frozenset(as_settings(trial.drawn).items()) for trial in trials}
    seed = (seed * 100_003 + len(trials)) % 2**32
    drawn = () if search.sampler == "grid" else _candidates(search, trials, seed)
    for candidate in itertools.chain(drawn, every_setting(search)):
        if frozenset(as_settings(candidate).items()) not in tried:
            break
    return Trial(drawn=candidate)


# Judging


def _points(search: Search, record: Trials, trial: Trial) -> list[tuple[int, int]]:
    """Where the trial has yet to be judged: each point's number, and its place on the curve."""
    passed, steps = max(map(int, trial.reports), default=0), record.full_steps
    eighths = [(number, steps * number // 8) for number in JUDGED_AT_EIGHTHS] if steps else []
    points = [(band, band) for band in search.bands] or eighths
    return [point for point in points if point[0] > passed] if search.prune and not trial.is_behind else []


def next_point(search: Search, record: Trials, trial: Trial) -> int | None:
    return next((place for _, place in _points(search, record, trial)), None)


def judge(search: Search, record: Trials, trial: Trial, curve: Curve) -> bool:
    """Take in the points that the curve has passed since last time. Whether the trial should stop.

    For a search with bands, the curve has the count of earlier values in place of the step.
    """
    for number, place in _points(search, record, trial) if curve else ():
        if trial.is_behind or not curve[0][0] <= place <= curve[-1][0]:
            continue
        value = curve[bisect.bisect_right(curve, place, key=lambda point: point[0]) - 1][1]
        if is_finite := math.isfinite(value):
            trial.reports[str(number)] = value
        ranked = sorted(
            search.sign * other.reports[str(number)] for other in record.trials if str(number) in other.reports
        )
        share = int(len(ranked) / search.eta)
        kept = share + 1 if search.bands else share if len(ranked) > MIN_RIVALS else len(ranked)
        is_behind = not is_finite or search.sign * value > ranked[kept - 1]
        if is_behind and trial.state == "open":
            where = f"after {place:,} logged values" if search.bands else f"at step {place:,}"
            trial.is_behind, trial.reason = (
                True,
                f"its {search.metric} of {value:.4g} {where} was behind the other trials",
            )
    return trial.is_behind


def close(
    search: Search, record: Trials, trial: Trial, curve: Curve, has_finished: bool, failure: str | None = None
) -> None:
    """Give a trial its result, once its run has ended for good."""
    if curve:
        trial.step, trial.value = curve[-1][0], curve[-1][1] if math.isfinite(curve[-1][1]) else None
    if has_finished and trial.value is not None:
        record.full_steps = record.full_steps or trial.step
        trial.state, trial.reason, trial.is_behind = "finished", None, False
    elif has_finished:
        trial.state = "failed"
        trial.reason = f"its {search.metric} is not finite" if curve else f"it logged no {search.metric}"
    elif trial.is_behind:
        trial.state = "pruned"
    else:
        trial.state, trial.reason = "failed", failure


def best_trial(search: Search, trials: Sequence[Trial]) -> int | None:
    """The index of the finished trial with the best value. Of equal ones, that which took the fewest steps."""
    finished = [(search.sign * (t.value or 0), t.step, i) for i, t in enumerate(trials) if t.state == "finished"]
    return min(finished)[2] if finished else None


def trial_count(search: Search, trials: Sequence[Trial]) -> int:
    """How many it makes in all. Once one has reached the target, no more are drawn."""
    if search.target is None or (best := best_trial(search, trials)) is None:
        return search.trials
    return len(trials) if search.sign * (trials[best].value or 0) <= search.sign * search.target else search.trials
