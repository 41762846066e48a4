"""MiniGrid and BabyAI, which declare their symbols as bytes from 0 to 255, as if they were pictures."""

import warnings
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.constants import OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.minigrid_env import MiniGridEnv

from rlaunch.common.errors import UserError
from rlaunch.envs import gym_batch
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env
from rlaunch.envs.gym_spaces import ByteGrids

MAX_SIDE = 32  # the largest map is 25 cells a side, and the smallest picture 40 pixels


class MapPixels(gymnasium.Wrapper[Array, Any, Any, Any]):
    """The picture of the whole map that MiniGrid's `RGBImgObsWrapper` gives with `highlight=False`.

    That wrapper draws every cell at every step. This one draws only the cells that have changed.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], tile_size: int = 4) -> None:
        super().__init__(env)
        if not isinstance(world := env.unwrapped, MiniGridEnv):
            raise UserError("MapPixels is for MiniGrid's tasks. Remove it from env.wrappers.")
        self._world, self._tile_size = world, tile_size
        shape = (world.height * tile_size, world.width * tile_size, 3)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self._map, self._cells = np.zeros(shape, np.uint8), list[Any]()
        # The agent's own view is not used, and would take most of a step's time.
        world.gen_obs = partial(dict, world.observation_space.sample())

    def _draw(self, picture: Array, column: int, row: int, direction: int | None = None) -> None:
        size = self._tile_size
        tile = Grid.render_tile(self._world.grid.get(column, row), direction, tile_size=size)
        picture[row * size : (row + 1) * size, column * size : (column + 1) * size] = tile

    def _with_agent(self, column: int, row: int) -> Array:
        picture = self._map.copy()
        self._draw(picture, column, row, self._world.agent_dir)
        return picture

    def _observe(self, toggled: bool = False) -> Array:
        world, cells = self._world, self._world.grid.grid
        if cells != self._cells:
            for index, cell in enumerate(cells):
                if not self._cells or cell is not self._cells[index]:
                    self._draw(self._map, index % world.width, index // world.width)
            self._cells = list(cells)
        if toggled:  # a door opens without being replaced
            self._draw(self._map, *world.front_pos.tolist())
        return self._with_agent(*world.agent_pos)

    def observations_by_cell(self) -> list[list[Array | None]]:
        """From each empty cell, facing as the agent now does."""
        grid = self._world.grid
        return [
            [None if grid.get(column, row) else self._with_agent(column, row) for column in range(grid.width)]
            for row in range(grid.height)
        ]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self._observe(), info

    def step(self, action: Any) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        _, *outcome = self.env.step(action)
        return self._observe(action == Actions.toggle), *outcome  # type: ignore[return-value]


def make_batch(*arguments: Any, **keywords: Any) -> Env:
    warnings.filterwarnings("ignore", ".*passed to `ReseedWrapper.reset`")  # to ignore our seed is what it is for
    return gym_batch.make_batch(*arguments, **keywords, byte_grids=ByteGrids(MAX_SIDE, symbols=len(OBJECT_TO_IDX)))
