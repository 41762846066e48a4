"""The batched environment that agents are trained on, built from single games."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlaunch.envs.actions import ActionKind, ActionSpace

if TYPE_CHECKING:
    from rlaunch.envs.observations import Observer

Array = NDArray[Any]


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

    def random_actions(self, random: np.random.Generator, count: int) -> Array:
        """`[count, *action_shape]`, uniformly."""
        shape = (count, *self.action_shape)
        if self.action_kind == "box":
            return random.uniform(-1, 1, shape).astype(np.float32)
        return random.integers(2 if self.action_kind == "multi_binary" else self.choices or self.actions, size=shape)


class Episode(NamedTuple):
    slot: int
    score: float
    length: int
    facts: dict[str, float] = {}  # what else the game measures, such as a distance


class _Outcome(NamedTuple):
    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    episodes: list[Episode]


class Step(_Outcome):
    """Where an episode ended, `observations` already holds the first one of the next.

    A lost life can make a step `terminated` too. The game then goes on, and `episodes` has only whole games.
    """

    # By slot, the last observation of each episode that was truncated. It is no field, so a step unpacks into five.
    final_observations: Mapping[int, Array] = MappingProxyType({})


class Game:
    """One environment. Its frames are `[height, width, channels]` or `[features]`."""

    actions: int
    action_space: ActionSpace | None = None  # for actions other than 0 to `actions` - 1
    observer: "Observer | None" = None  # what makes a frame of an observation, where the two differ
    observation: Any = None  # the latest one before that; where this is None, `render` gives it
    lost_life = False  # whether learning is to take the latest step as an episode's last, though the game goes on

    def reset(self) -> Array:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        """The frame, the reward, whether the game is over, and whether it was cut short."""
        raise NotImplementedError

    def render(self) -> Array:
        raise NotImplementedError

    def facts(self) -> dict[str, float]:
        """About the episode that has just ended."""
        return {}

    def visits(self) -> Array | None:
        """Steps spent so far in each cell of the game's map, with -1 where there is no floor."""
        return None

    def add_visits(self, earlier: Array) -> None:
        """Takes over the `visits` of the game that it replaces, after a restart or a resume."""

    def frames_by_cell(self) -> list[list[Array | None]] | None:
        """For a game that draws a whole map: the frame from each cell, by rows, or None where there is no floor."""
        return None

    def warnings(self) -> list[str]:
        """What is likely to go wrong with this game as it is set up."""
        return []

    def close(self) -> None:
        pass


class EmulatedGame(Game):
    """A game whose emulator would push Python out of the cache, so a batch emulates first and draws afterwards."""

    def emulate(self, action: Any) -> tuple[float, bool, bool]:
        """All of `step` but the frame."""
        raise NotImplementedError

    def frame(self) -> Array:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        outcome = self.emulate(action)
        return self.frame(), *outcome


def _stepped(games: Sequence[Any], actions: Sequence[Any]) -> Iterator[tuple[Array, float, bool, bool]]:
    if not isinstance(games[0], EmulatedGame):
        return (game.step(action) for game, action in zip(games, actions, strict=True))
    outcomes = [game.emulate(action) for game, action in zip(games, actions, strict=True)]
    return ((game.frame(), *outcome) for game, outcome in zip(games, outcomes, strict=True))


def drop_oldest_frame(stack: Array, width: int) -> None:
    """Makes room for a new frame in the last `width` places of the last axis."""
    if width > 16:
        stack[..., :-width] = stack[..., width:]
        return
    # One channel at a time: numpy is slow when its innermost loop is a few bytes long.
    for channel in range(stack.shape[-1] - width):
        stack[..., channel] = stack[..., channel + width]


class Env:
    """Steps a batch of games, stacks image frames and keeps each episode's raw score.

    Observations come in one array that the next step overwrites.
    """

    metrics: tuple[str, ...] = ()  # the keys of its episodes' `facts`

    def __init__(
        self,
        games: Sequence[Game],
        frames: int,
        max_steps: int | None = None,
        augment: Callable[[Array], Array] | None = None,
    ) -> None:
        self.games, self._max_steps, self._augment = games, max_steps, augment
        first = [game.reset() for game in games]
        self.frame_shape, self._width = first[0].shape, first[0].shape[-1]
        self.observer = observer = games[0].observer
        self.frames = frames if (observer.wants_frames if observer else first[0].ndim == 3) else 1
        self._stack = np.stack([np.tile(frame, self.frames) for frame in first])
        self.observations = augment(self._stack) if augment else self._stack
        self.action_space = own = games[0].action_space or ActionSpace.discrete(games[0].actions)
        choices = own.choices if own.kind == "multi_discrete" else ()
        self.spaces = Spaces(
            self.observations.shape[1:], own.outputs, own.kind, choices, observer.parts if observer else ()
        )
        self._scores = [0.0] * len(games)
        self._lengths = [0] * len(games)
        self._first_cuts = [0] * len(games)

    def stagger(self, steps: int) -> None:
        """Cuts first episodes off at even spaces within `steps`, and reports no score for those.

        Games whose episodes have one length would otherwise stay in step, and each batch would show one part of them.
        """
        self._first_cuts = [steps * slot // len(self.games) for slot in range(len(self.games))]

    def step(self, actions: Sequence[Any] | Array) -> Step:
        """`actions` are `[batch, *spaces.action_shape]`."""
        count, stack = len(self.games), self._stack
        rewards = np.empty(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        episodes, finals = [], {}
        if self.frames > 1:
            drop_oldest_frame(stack, self._width)
        for slot, (frame, reward, over, cut_short) in enumerate(
            _stepped(self.games, self.action_space.native(actions))
        ):
            game = self.games[slot]
            stack[slot, ..., -self._width :] = frame
            rewards[slot] = reward
            self._scores[slot] += reward
            self._lengths[slot] += 1
            is_whole = over or cut_short or self._lengths[slot] == self._max_steps
            if is_whole or self._lengths[slot] == self._first_cuts[slot]:
                terminated[slot], truncated[slot] = over, not over
                if is_whole:
                    episodes.append(Episode(slot, self._scores[slot], self._lengths[slot], game.facts()))
                self._scores[slot], self._lengths[slot], self._first_cuts[slot] = 0.0, 0, 0
                if not over:
                    final = stack[slot, None].copy()
                    finals[slot] = (self._augment(final) if self._augment else final)[0]
                stack[slot] = np.tile(game.reset(), self.frames)
            elif game.lost_life:
                terminated[slot] = True
        self.observations = self._augment(stack) if self._augment else stack
        step = Step(self.observations, rewards, terminated, truncated, episodes)
        if finals:
            step.final_observations = finals
        return step

    def latest_observation(self, slot: int) -> Any:
        """As the game itself gives it, before any preprocessing."""
        if self.observer is None:
            return self._stack[slot, ..., -self._width :].copy()
        game = self.games[slot]
        return game.render() if game.observation is None else game.observation

    def close(self) -> None:
        for game in self.games:
            game.close()
