"""What a search is asked to do, and the record of its trials. Neither needs Optuna."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, cast, get_args

from msgspec import Struct

from rlaunch.common.errors import UserError, suggest
from rlaunch.config import load
from rlaunch.config.schema import Profile
from rlaunch.queue import grid

SEARCH_FORMAT = 1
RETURN = "return"

Shape = Literal["loguniform", "uniform", "int", "logint", "choice"]
Sampler = Literal["tpe", "random"]
Value = float | int | str


class Distribution(Struct, frozen=True):
    shape: Shape
    low: float = 0
    high: float = 0
    choices: tuple[str, ...] = ()

    @property
    def is_whole(self) -> bool:
        return self.shape in ("int", "logint")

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


class Trial(Struct, kw_only=True):
    """An open trial is one that has been drawn and has no result yet."""

    drawn: dict[str, Value]
    state: Literal["open", "finished", "pruned", "failed"] = "open"
    value: float | None = None
    step: int = 0
    reason: str | None = None
    reports: dict[str, float] = {}  # its values where it was judged, by eighths of a whole trial
    is_behind: bool = False


class Trials(Struct, kw_only=True):
    format: int = SEARCH_FORMAT
    trials: list[Trial] = []
    full_steps: int | None = None


def _distribution(key: str, text: str) -> Distribution:
    if not (match := re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text, re.DOTALL)):
        raise UserError(
            f"--search takes KEY=DISTRIBUTION, such as 'vars.lr=loguniform(1e-4,1e-2)'. Got '{f'{key}={text}'[:80]}'."
        )
    if (name := match[1].casefold()) not in get_args(Shape):
        raise UserError(f"--search {key}: there is no distribution '{match[1]}'. {suggest(name, get_args(Shape))}")
    shape = cast(Shape, name)
    if shape == "choice":
        if not (choices := grid.split_values(match[2])):
            raise UserError(f"--search {key}: choice needs values, as in choice(64,128).")
        return Distribution(shape, choices=tuple(choices))
    try:
        low, high = map(float, match[2].split(","))
    except ValueError:
        raise UserError(f"--search {key}: {shape} takes two numbers, as in {shape}(1,8).") from None
    distribution = Distribution(shape, low, high)
    if not (math.isfinite(high - low) and low < high):
        raise UserError(f"--search {key}: the bounds must be finite, with the lower one first.")
    if shape.startswith("log") and low <= 0:
        raise UserError(f"--search {key}: {shape} needs bounds above 0. Use {shape[3:]} for a range that holds 0.")
    if distribution.is_whole and not (low.is_integer() and high.is_integer() and max(-low, high) < 2**53):
        raise UserError(f"--search {key}: {shape} takes whole numbers. Use uniform or loguniform for others.")
    return distribution


def parse_space(assignments: Sequence[str]) -> dict[str, Distribution]:
    pairs = [(key.strip(), text) for key, _, text in (assignment.partition("=") for assignment in assignments)]
    if grid.has_repeats([key for key, _ in pairs]):
        raise UserError("--search names one key twice. Give each key one distribution.")
    return {key: _distribution(key, text) for key, text in pairs}


def as_settings(drawn: Mapping[str, Value]) -> dict[str, str]:
    """Each value as the run gets it. Six digits keep commands and tables readable."""
    return {key: f"{value:.6g}" if isinstance(value, float) else str(value) for key, value in drawn.items()}


def as_overrides(drawn: Mapping[str, Value]) -> list[load.Override]:
    return [load.parse_assignment(f"{key}={text}", "--search") for key, text in as_settings(drawn).items()]


def template(profile_with: grid.Loader, space: Mapping[str, Distribution]) -> Profile:
    """The profile that each trial amends. A key that refuses its range is reported now, and not by every trial."""
    examples = {key: distribution.examples() for key, distribution in space.items()}
    first = {key: values[0] for key, values in examples.items()}
    for key, values in examples.items():
        for value in values[1:]:
            profile_with(as_overrides(first | {key: value}))
    return grid.as_job(profile_with(as_overrides(first)))


def best_trial(search: Search, trials: Sequence[Trial]) -> int | None:
    """The index of the finished trial with the best value. Of equal ones, that which took the fewest steps."""
    sign = 1 if search.minimize else -1
    finished = [(sign * (t.value or 0), t.step, index) for index, t in enumerate(trials) if t.state == "finished"]
    return min(finished)[2] if finished else None
