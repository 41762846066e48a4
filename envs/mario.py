"""One level of Super Mario Bros. on nes-py, for runs that were trained on it."""

import io
from contextlib import redirect_stderr
from typing import Any

from rlaunch.envs.base import Array, Game
from rlaunch.envs.mario_rules import ACTIONS, REPEAT, WRAPPED_X, screen_reader
from rlaunch.envs.observations import Observer
from rlaunch.envs.settings import EnvSettings

with redirect_stderr(io.StringIO()):  # old Gym prints advice that rlaunch's users cannot act on
    from gym_super_mario_bros import SuperMarioBrosEnv
    from nes_py import nes_env


# nes-py computes with bytes from numpy arrays, which overflow since NumPy 2. These give wide integers.
class _Rom(nes_env.ROM):  # type: ignore[misc]
    @property
    def header(self) -> Array:
        return self.raw_data[:16].astype(int)


class _Level(SuperMarioBrosEnv):  # type: ignore[misc]
    def _ram_buffer(self) -> Any:
        return memoryview(super()._ram_buffer())

    def _get_info(self) -> dict[str, Any]:
        return {"x_pos": self._x_position, "flag_get": self._flag_get}


nes_env.ROM = _Rom


class MarioGame(Game):
    actions = len(ACTIONS)

    def __init__(self, level: str, settings: EnvSettings) -> None:
        self._level = _Level(target=tuple(map(int, level.split("-"))))
        self._distance, self._arrived = 0, False
        self._reader = screen_reader(self._level.screen.shape, settings)
        self.observer = Observer([self._reader])

    def _frame(self) -> Array:
        return self._reader.read(self._level.screen)

    def reset(self) -> Array:
        self._level.reset()
        self._distance = 0
        return self._frame()

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        total = 0.0
        for _ in range(REPEAT):
            _, reward, over, info = self._level.step(ACTIONS[action])
            total += reward
            if over:
                break
        if info["x_pos"] < WRAPPED_X:
            self._distance = max(self._distance, info["x_pos"])
        self._arrived = bool(info["flag_get"])
        return self._frame(), total, over, False

    def facts(self) -> dict[str, float]:
        return {"distance": self._distance, "success": float(self._arrived)}

    def render(self) -> Array:
        return self._level.screen.copy()

    def close(self) -> None:
        self._level.close()


def make_game(name: str, settings: EnvSettings, _seed: int, _render: bool) -> Game:
    return MarioGame(name, settings)
