"""Any Gymnasium environment with discrete actions and image or vector observations."""

import importlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.envs import atari, families, tasks
from rlaunch.envs.base import Array, Game
from rlaunch.envs.images import shrink
from rlaunch.envs.settings import EnvSettings

tasks.register()


def _create(env_id: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    """`Id`, `module:Id` for an id that the module registers, or `module:factory`."""
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        module = importlib.import_module(module_name)
        if name not in gymnasium.registry and hasattr(module, name):
            return import_object(env_id)(**options)
    name = {known.casefold(): known for known in gymnasium.registry}.get(name.casefold(), name)
    try:
        return gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        known = {*gymnasium.registry, *atari.known_ids(), *families.known_ids()}
        raise UserError(f"No environment has the id '{env_id}'. {suggest(name, known)}") from None


class GymGame(Game):
    def __init__(self, settings: EnvSettings, seed: int, render: bool) -> None:
        self._env = _create(settings.id, settings.options)
        if render and self._env.render_mode is None and "rgb_array" in self._env.metadata["render_modes"]:
            self._env.close()
            self._env = _create(settings.id, {**settings.options, "render_mode": "rgb_array"})
        action_space, self._space = self._env.action_space, self._env.observation_space
        if not isinstance(action_space, spaces.Discrete):
            raise UserError(
                f"'{settings.id}' has the action space {action_space}. "
                "The built-in agents need Discrete actions: choose another environment, or wrap this one."
            )
        if not self._space.is_np_flattenable:
            raise UserError(
                f"'{settings.id}' has the observation space {self._space}. "
                "Wrap it so that it gives an image or a vector."
            )
        self.actions, self._first_action = int(action_space.n), int(action_space.start)
        shape = self._space.shape or ()
        pictured = len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= 4)
        self._is_image = pictured and self._space.dtype == np.uint8
        self._size = settings.size
        self._seed: int | None = seed
        self._latest: Any = None

    def _picture(self) -> Array:
        """The latest image observation as grey `[height, width]` or colour `[height, width, 3]`."""
        image = np.atleast_3d(self._latest)
        if image.shape[2] > 4:
            image = np.moveaxis(image, 0, 2)
        return image if image.shape[2] == 3 else image.mean(axis=2).astype(np.uint8)

    def _frame(self, observation: Any) -> Array:
        self._latest = observation
        if self._is_image:
            return shrink(Image.fromarray(self._picture()), self._size)
        return np.asarray(spaces.flatten(self._space, observation), np.float32)

    def reset(self) -> Array:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed = None
        return self._frame(observation)

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        observation, reward, terminated, truncated, _ = self._env.step(action + self._first_action)
        return self._frame(observation), float(reward), bool(terminated), bool(truncated)

    def render(self) -> Array:
        if self._env.render_mode == "rgb_array":
            return np.asarray(self._env.render())
        if self._is_image:
            return self._picture()
        raise UserError("This environment draws no picture: it needs the render mode 'rgb_array'.")

    def close(self) -> None:
        self._env.close()
