"""MiniGrid and BabyAI, which declare their symbols as bytes from 0 to 255, as if they were pictures."""

from minigrid.core.constants import OBJECT_TO_IDX

from rlaunch.envs.base import Game
from rlaunch.envs.gym import GymGame
from rlaunch.envs.gym_spaces import ByteGrids
from rlaunch.envs.settings import EnvSettings

MAX_SIDE = 32  # the largest map is 25 cells a side, and the smallest picture 40 pixels


def make_game(name: str, settings: EnvSettings, seed: int, render: bool) -> Game:
    return GymGame(settings, seed, render, name, ByteGrids(MAX_SIDE, symbols=len(OBJECT_TO_IDX)))
