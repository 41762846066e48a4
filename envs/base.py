"""What agents and environments exchange: the spaces, a batch's step, and a finished episode."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ActionKind = Literal["discrete", "box", "multi_discrete", "multi_binary"]


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sides(shape: tuple[int, ...]) -> str:
    """Such as "a 42x42" or "an 8x8"."""
    article = "an" if str(shape[0]).startswith("8") or shape[0] in (11, 18) else "a"
    return f"{article} {shape[0]}x{shape[1]}"


@dataclass(frozen=True)
class Part:
    """A piece of a frame that gets an encoder of its own. An image or a grid is `[height, width, channels]`."""

    name: str
    kind: Literal["vector", "image", "grid"]
    shape: tuple[int, ...]
    symbols: int = 0  # how many values a grid's cell can hold, or 0 where it holds any number

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> str:
        if self.kind == "vector":
            return count_of(self.size, "number")
        content = count_of(
            self.shape[2], "channel" if self.kind == "image" else "symbol" if self.symbols > 2 else "plane"
        )
        return f"{sides(self.shape)} {self.kind} of {content}{' a cell' * (self.symbols > 2)}"


def random_legal(random: np.random.Generator, masks: Array, choices: tuple[int, ...]) -> Array:
    """An action for each row of `masks`. `choices` is empty for `Discrete` actions."""
    scores = masks + random.random(masks.shape)
    if not choices:
        return scores.argmax(1)
    return np.stack([part.argmax(1) for part in np.split(scores, np.cumsum(choices)[:-1], 1)], 1)


@dataclass(frozen=True)
class Spaces:
    """What an agent sees and does.

    Observations are `[height, width, channels]` of uint8, or `[features]` of float32, with the latest frames side by
    side in the last axis. Where there are `parts`, a frame is those in order; `Encoder` takes it apart.
    Actions depend on `action_kind`:

    | kind           | `actions` counts | one action                                                        |
    | discrete       | the choices      | an integer below `actions`                                        |
    | box            | the dimensions   | `[actions]` floats; -1 and 1 are the bounds, and more is clipped  |
    | multi_discrete | `sum(choices)`   | `[len(choices)]` integers, each below its number in `choices`     |
    | multi_binary   | the switches     | `[actions]` of 0 or 1                                             |
    """

    shape: tuple[int, ...]
    actions: int
    action_kind: ActionKind = "discrete"
    choices: tuple[int, ...] = ()
    parts: tuple[Part, ...] = ()
    masked: bool = False  # whether an observation's last `actions` numbers are 1 for each legal choice, and else 0

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def action_shape(self) -> tuple[int, ...]:
        """Of one action."""
        return () if self.action_kind == "discrete" else (len(self.choices) or self.actions,)

    def describe_actions(self) -> str:
        return {
            "discrete": f"one of {self.actions} actions",
            "box": count_of(self.actions, "continuous action"),
            "multi_discrete": f"{count_of(len(self.choices), 'choice')} at once",
            "multi_binary": count_of(self.actions, "on-or-off action"),
        }[self.action_kind]

    def random_actions(self, random: np.random.Generator, count: int, observations: Array | None = None) -> Array:
        """`[count, *action_shape]`, uniformly from those that are legal after `observations`."""
        if self.masked and observations is not None:
            return random_legal(random, observations[:, -self.actions :], self.choices)
        shape = (count, *self.action_shape)
        if self.action_kind == "box":
            return random.uniform(-1, 1, shape).astype(np.float32)
        return random.integers(2 if self.action_kind == "multi_binary" else self.choices or self.actions, size=shape)


@dataclass(frozen=True)
class ActionSpace:
    """An environment's own actions. The bounds are flat and inclusive, and a box's may be infinite."""

    kind: ActionKind
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    @classmethod
    def discrete(cls, count: int, start: int = 0) -> "ActionSpace":
        return cls("discrete", (start,), (start + count - 1,))

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each component has. A box has none to count."""
        if self.kind == "box":
            return ()
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def outputs(self) -> int:
        """How many logits or means an agent gives."""
        return len(self.low) if self.kind in ("box", "multi_binary") else sum(self.choices)

    @cached_property
    def mapping(self) -> tuple[Any, Any, Any, Any]:
        """The scale and the offset that take an agent's action to the environment's, and the bounds to clip to."""
        low, high = np.array(self.low, float), np.array(self.high, float)
        if self.kind != "box":
            return np.ones_like(low), low, low, high
        # Many environments write "no bound" as the largest float.
        bounded = np.maximum(abs(low), abs(high)) < 1e30
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return (top - bottom) / 2, (top + bottom) / 2, low, high

    def native(self, actions: Any) -> Any:
        """A batch of an agent's actions as the environment's `step` takes each of them."""
        if self.kind == "discrete":
            chosen = np.asarray(actions, int)
            return (chosen + int(self.low[0]) if self.low[0] else chosen).tolist()
        scale, offset, low, high = self.mapping
        values = np.minimum(np.maximum(np.asarray(actions).reshape(-1, len(low)) * scale + offset, low), high)
        if not self.dtype.startswith("float"):
            values = values.round()
        return values.astype(self.dtype).reshape(-1, *self.shape)


class Episode(NamedTuple):
    slot: int
    score: float
    length: int
    facts: dict[str, float] = {}  # what else the environment measures, such as a distance


class Step(NamedTuple):
    """Where an episode ended, `observations` already holds the first one of the next.

    A lost life can make a step `terminated` too. The episode then goes on, and `episodes` has only whole ones.
    """

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    episodes: list[Episode]
    final_observations: dict[int, Array] = {}  # by slot, the last one of each episode that was truncated
