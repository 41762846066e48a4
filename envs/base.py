"""The batched environment that agents are trained on, built from single games."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Spaces:
    """Observations are `[height, width, channels]` of uint8, or `[features]` of float32."""

    shape: tuple[int, ...]
    actions: int

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3


class Episode(NamedTuple):
    slot: int
    score: float
    length: int
    facts: dict[str, float] = {}  # what else the game measures, such as a distance


class Step(NamedTuple):
    """Where an episode ended, `observations` already holds the first one of the next."""

    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    episodes: list[Episode]


class Game:
    """One environment. Its frames are `[height, width, channels]` or `[features]`."""

    actions: int

    def reset(self) -> Array:
        raise NotImplementedError

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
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

    def close(self) -> None:
        pass


class Env:
    """Steps a batch of games, stacks image frames and keeps each episode's raw score.

    Observations come in one array that the next step overwrites.
    """

    def __init__(
        self,
        games: Sequence[Game],
        frames: int,
        max_steps: int | None = None,
        augment: Callable[[Array], Array] | None = None,
    ) -> None:
        self.games, self._max_steps, self._augment = games, max_steps, augment
        first = [game.reset() for game in games]
        self._width = first[0].shape[-1]
        self.frames = frames if first[0].ndim == 3 else 1
        self._stack = np.stack([np.tile(frame, self.frames) for frame in first])
        self.observations = augment(self._stack) if augment else self._stack
        self.spaces = Spaces(self.observations.shape[1:], games[0].actions)
        self._scores = [0.0] * len(games)
        self._lengths = [0] * len(games)

    def step(self, actions: Sequence[int]) -> Step:
        count, stack = len(self.games), self._stack
        rewards = np.empty(count, np.float32)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        episodes = []
        # One channel at a time: numpy is slow when its innermost loop is a few bytes long.
        for channel in range(stack.shape[-1] - self._width):
            stack[..., channel] = stack[..., channel + self._width]
        for slot, (game, action) in enumerate(zip(self.games, actions, strict=True)):
            frame, reward, over, cut_short = game.step(action)
            rewards[slot] = reward
            self._scores[slot] += reward
            self._lengths[slot] += 1
            if over or cut_short or self._lengths[slot] == self._max_steps:
                terminated[slot], truncated[slot] = over, not over
                episodes.append(Episode(slot, self._scores[slot], self._lengths[slot], game.facts()))
                self._scores[slot], self._lengths[slot] = 0.0, 0
                stack[slot] = np.tile(game.reset(), self.frames)
            else:
                stack[slot, ..., -self._width :] = frame
        self.observations = self._augment(stack) if self._augment else stack
        return Step(self.observations, rewards, terminated, truncated, episodes)

    def close(self) -> None:
        for game in self.games:
            game.close()
