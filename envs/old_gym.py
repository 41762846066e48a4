"""Environments of the `gym` package, which Gymnasium replaced, behind Gymnasium's interface."""

import inspect
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rlaunch.common.errors import UserError

FOUR_VALUES = "expected 5, got 4"


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    return "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def is_old_env(env: object) -> bool:
    """One of gym's, or one that kept gym's first interface when it was moved to Gymnasium's classes."""
    if "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env):
        return True
    return not isinstance(env, gymnasium.Wrapper) and not _takes_seed(env)


def has_info(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def mixed_interface(symptom: str) -> UserError:
    return UserError(
        f"This environment's {symptom}, as in the old gym package before version 0.26, but it is declared or wrapped "
        "as a newer one. Let `reset` return (observation, info) and `step` return (observation, reward, terminated, "
        "truncated, info). Or keep it a subclass of gym.Env, and name that class as `-e module:Class`."
    )


def registers(name: str) -> bool:
    """Whether `gym` has been imported and knows this id."""
    if "gym" not in sys.modules:
        return False
    registry = sys.modules["gym"].envs.registry
    return name in getattr(registry, "env_specs", registry)


def make(name: str, **options: Any) -> Any:
    return sys.modules["gym"].make(name, **options)


def converted(space: Any) -> Any:
    """The same space in Gymnasium's classes."""
    if isinstance(space, spaces.Space) or "gym" not in sys.modules:
        return space
    old = sys.modules["gym"].spaces
    if isinstance(space, old.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
    if isinstance(space, old.Discrete):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if isinstance(space, old.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    if isinstance(space, old.MultiBinary):
        return spaces.MultiBinary(space.n)
    if isinstance(space, old.Tuple):
        return spaces.Tuple(map(converted, space.spaces))
    if isinstance(space, old.Dict):
        return spaces.Dict([(key, converted(inner)) for key, inner in space.spaces.items()])
    return spaces.Space()


class OldGymEnv(gymnasium.Env[Any, Any]):
    """Serves both of gym's interfaces: that of version 0.26, and the one before it, whose `step` gives four values."""

    def __init__(self, env: Any) -> None:
        self._env = layer = env
        while layer is not None:
            if type(layer).__name__ == "PassiveEnvChecker":  # its checks use names that NumPy 2 has removed
                layer.checked_reset = layer.checked_step = layer.checked_render = True
            layer = vars(layer).get("env")
        self.observation_space, self.action_space = converted(env.observation_space), converted(env.action_space)
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {"render_modes": metadata.get("render_modes") or metadata.get("render.modes", [])}
        self.render_mode = getattr(env, "render_mode", None)
        self._takes_seed = _takes_seed(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self._takes_seed and hasattr(self._env, "seed"):
            self._env.seed(seed)
        result = self._env.reset(seed=seed) if self._takes_seed and seed is not None else self._env.reset()
        return result if has_info(result) else (result, {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self._env.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        inner = getattr(self._env, "unwrapped", self._env)
        if "mode" in inspect.signature(inner.render).parameters:
            return np.asarray(inner.render(mode="rgb_array"))
        inner.render_mode = "rgb_array"
        return np.asarray(self._env.render())

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()
