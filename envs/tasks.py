"""Small tasks that show in seconds whether an agent can learn."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlaunch.envs.base import Array


class DelayedWalk(gymnasium.Env[Array, Any]):
    """Walk a line to the side that a cue names; the only reward comes `delay` steps after the walk.

    The walk lasts `walk` steps. Then actions do nothing, and the cue and position are hidden.
    The reward is 1 for standing at least `distance` cells out on the cue's side, and otherwise 0.
    Observations are the cue, the position and the share of the episode that has passed.
    """

    def __init__(self, walk: int = 20, distance: int = 6, delay: int = 20) -> None:
        self.observation_space = spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = spaces.Discrete(2)
        self._walk, self._distance, self._length = walk, distance, walk + delay
        self._side = self._position = self._time = 0

    def _observe(self) -> Array:
        seen = [self._side, self._position / self._walk] if self._time < self._walk else [0, 0]
        return np.array([*seen, self._time / self._length], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._side = 1 if self.np_random.random() < 0.5 else -1
        self._position = self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if self._time < self._walk:
            self._position += 1 if action else -1
        self._time += 1
        over = self._time == self._length
        arrived = self._position * self._side >= self._distance
        return self._observe(), float(over and arrived), over, False, {}


def register() -> None:
    gymnasium.register("rlaunch/DelayedWalk-v0", entry_point=f"{__name__}:DelayedWalk")
