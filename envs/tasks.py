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


class Recall(gymnasium.Env[Array, Any]):
    """The first observation shows one of `cues` cues. Naming it `delay` steps later earns 1."""

    def __init__(self, cues: int = 4, delay: int = 6) -> None:
        self.observation_space = spaces.Box(0, 1, (cues + 1,), np.float32)
        self.action_space = spaces.Discrete(cues)
        self._cues, self._delay, self._cue, self._time = cues, delay, 0, 0

    def _observe(self) -> Array:
        observation = np.zeros(self._cues + 1, np.float32)
        observation[self._cue], observation[-1] = self._time == 0, self._time / self._delay
        return observation

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(self._cues)), 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        over = self._time == self._delay
        self._time += not over
        return self._observe(), float(over and action == self._cue), over, False, {}


class SparseMaze(gymnasium.Env[Array, Any]):
    """From S to G within `limit` steps, for the only reward. Every floor cell has a pattern of its own.

    The left half of the 12 x 24 image is the 3 x 3 cells around the agent. The right half is black, or shows
    static that no action can steer: everywhere with `noise`, and only in the first room with `television`.
    """

    PLAN = (
        "#############",
        "#S..#...#...#",
        "#.#...#.#.#.#",
        "#...###...#.#",
        "###########.#",
        "#G..#...#...#",
        "#.#...#...#.#",
        "#############",
    )
    MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
    CELL = 4
    FIRST_ROOM_END = 4

    def __init__(self, noise: bool = False, limit: int = 100, television: bool = False) -> None:
        self.observation_space = spaces.Box(0, 255, (3 * self.CELL, 6 * self.CELL), np.uint8)
        self.action_space = spaces.Discrete(len(self.MOVES))
        self._noise, self._television, self._limit = noise, television, limit
        self._place, self._time = (1, 1), 0
        floor = np.kron([[cell != "#" for cell in row] for row in self.PLAN], np.ones((self.CELL, self.CELL), bool))
        self._world = np.random.default_rng(0).integers(64, 256, floor.shape, np.uint8) * floor

    def _observe(self) -> Array:
        (row, column), cell = self._place, self.CELL
        view = self._world[(row - 1) * cell : (row + 2) * cell, (column - 1) * cell : (column + 2) * cell]
        noisy = self._noise or (self._television and max(row, column) < self.FIRST_ROOM_END)
        beside = self.np_random.integers(0, 256, view.shape, np.uint8) if noisy else np.zeros_like(view)
        return np.concatenate([view, beside], 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._time = (1, 1), 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        row, column = self._place[0] + self.MOVES[action][0], self._place[1] + self.MOVES[action][1]
        if self.PLAN[row][column] != "#":
            self._place = row, column
        self._time += 1
        arrived = self.PLAN[row][column] == "G"
        return self._observe(), float(arrived), arrived, self._time == self._limit, {}


class FourRooms(gymnasium.Env[Array, Any]):
    """From the top left corner to the bottom left one within `limit` steps, for the only reward.

    The map is `size` cells a side. Each wall between two rooms has a door in its middle, `door` cells wide, but for
    the wall on the left. So the way leads right, down and left, and no one direction finds it. The target is a square
    as wide as a door. The observation is the row and the column, each from -1 to 1.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}
    MOVES = SparseMaze.MOVES
    CELL_PIXELS = 4

    def __init__(self, size: int = 31, limit: int = 300, door: int = 5, render_mode: str | None = None) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space, self.render_mode = spaces.Discrete(len(self.MOVES)), render_mode
        self._limit, self._target = limit, np.zeros((size, size), bool)
        self._target[-1 - door : -1, 1 : 1 + door] = True
        self._floor = np.zeros((size, size), bool)
        self._floor[1:-1, 1:-1] = True
        middle, first = size // 2, size // 4 - door // 2
        doors = np.r_[first : first + door, size - first - door : size - first]
        self._floor[middle] = self._floor[:, middle] = np.isin(np.arange(size), doors)
        self._floor[middle, :middle] = False
        self._observations = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, size, dtype=np.float32)], indexing="ij"), -1)
        self._start = self._place = (1, 1)
        self._time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._time = self._start, 0
        return self._observations[self._place].copy(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        place = self._place[0] + self.MOVES[action][0], self._place[1] + self.MOVES[action][1]
        if self._floor[place]:
            self._place = place
        self._time += 1
        arrived = bool(self._target[self._place])
        return self._observations[self._place].copy(), float(arrived), arrived, self._time == self._limit, {}

    def observations_by_cell(self) -> list[list[Array | None]]:
        rows = zip(self._observations, self._floor & ~self._target, strict=True)
        return [[seen if is_floor else None for seen, is_floor in zip(*row, strict=True)] for row in rows]

    def render(self) -> Any:
        picture = np.repeat(np.where(self._floor, 0, 110).astype(np.uint8)[..., None], 3, -1)
        picture[self._target], picture[self._place] = (0, 255, 0), (255, 0, 0)
        return picture.repeat(self.CELL_PIXELS, 0).repeat(self.CELL_PIXELS, 1)


def register() -> None:
    for task in (DelayedWalk, Recall, SparseMaze, FourRooms):
        gymnasium.register(f"rlaunch/{task.__name__}-v0", entry_point=f"{__name__}:{task.__name__}")
