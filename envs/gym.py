"""Any Gymnasium environment with image or vector observations."""

import importlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.envs import atari, families, tasks
from rlaunch.envs.actions import ActionKind, ActionSpace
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


def _action_space(space: Any, env_id: str) -> ActionSpace:
    if isinstance(space, spaces.Discrete):
        return ActionSpace.discrete(int(space.n), int(space.start))
    kind: ActionKind
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low, space.high
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_binary", np.zeros(space.shape), np.ones(space.shape)
    else:
        raise UserError(
            f"'{env_id}' has the action space {space}. The built-in agents take Discrete, Box, MultiDiscrete "
            "and MultiBinary actions: wrap the environment so that it has one of them."
        )
    return ActionSpace(kind, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()), space.shape, str(space.dtype))


class GymGame(Game):
    def __init__(self, settings: EnvSettings, seed: int, render: bool) -> None:
        self._env = _create(settings.id, settings.options)
        if render and self._env.render_mode is None and "rgb_array" in self._env.metadata["render_modes"]:
            self._env.close()
            self._env = _create(settings.id, {**settings.options, "render_mode": "rgb_array"})
        self.action_space, self._space = _action_space(self._env.action_space, settings.id), self._env.observation_space
        if not self._space.is_np_flattenable:
            raise UserError(
                f"'{settings.id}' has the observation space {self._space}. "
                "Wrap it so that it gives an image or a vector."
            )
        self.actions = self.action_space.outputs
        shape = self._space.shape or ()
        pictured = len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= 4)
        self._is_image = pictured and self._space.dtype == np.uint8
        self._is_vector = isinstance(self._space, spaces.Box) and len(shape) == 1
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
        if self._is_vector:
            return np.asarray(observation, np.float32)
        if self._is_image:
            return shrink(Image.fromarray(self._picture()), self._size)
        return np.asarray(spaces.flatten(self._space, observation), np.float32)

    def reset(self) -> Array:
        observation, _ = self._env.reset(seed=self._seed)
        self._seed = None
        return self._frame(observation)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return self._frame(observation), float(reward), bool(terminated), bool(truncated)

    def render(self) -> Array:
        if self._env.render_mode == "rgb_array":
            return np.asarray(self._env.render())
        if self._is_image:
            return self._picture()
        raise UserError("This environment draws no picture: it needs the render mode 'rgb_array'.")

    def close(self) -> None:
        self._env.close()
