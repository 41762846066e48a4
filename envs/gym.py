"""Any Gymnasium environment."""

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.envs import atari_rules, families, gym_spaces, old_gym, tasks
from rlaunch.envs.base import Array, Game
from rlaunch.envs.observations import GridReader, ImageReader
from rlaunch.envs.settings import EnvSettings

tasks.register()

_PALETTE = np.random.default_rng(0).integers(48, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]


def _registered(name: str, env_id: str) -> str:
    """The id as Gymnasium spells it."""
    if (name.casefold().startswith("ale/") or "-ram" in name.casefold()) and atari_rules.atari_roms():
        importlib.import_module("ale_py")  # which registers them
    spelt = {known.casefold(): known for known in gymnasium.registry}.get(name.casefold(), name)
    if spelt not in gymnasium.registry and not any(known.startswith(f"{spelt}-v") for known in gymnasium.registry):
        known = {*gymnasium.registry, *families.known_ids(), *atari_rules.atari_ids()}
        advice = suggest(name, known)
        if ":" not in env_id:
            advice += f" If a package registers it, write PACKAGE:{name}."
        raise UserError(f"No environment has the id '{env_id}'. {advice}")
    return spelt


def named_factory(env_id: str) -> Any:
    """The class or function of `module:name`, or None where the name is an id that the module registers."""
    module_name, _, name = env_id.rpartition(":")
    module = importlib.import_module(module_name)
    return None if name in gymnasium.registry else getattr(module, name, None)


def _factory(env_id: str) -> Any:
    """What makes `Id`, `module:Id` for an id that the module registers, or `module:factory`."""
    module_name, _, name = env_id.rpartition(":")
    if module_name:
        if (factory := named_factory(env_id)) is not None:
            return factory
        if old_gym.registers(name) and (module_name == "gym" or name not in gymnasium.registry):
            return partial(old_gym.make, name)
    return partial(gymnasium.make, _registered(name, env_id), disable_env_checker=True)


def _call(what: str, key: str, function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Tells keywords that do not fit from an error inside the user's code."""
    if not callable(function):
        raise UserError(f"'{what}' is neither a class nor a function.")
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise UserError(f"'{what}' cannot be called: {error}. Correct its keywords under {key}.") from None
    try:
        env = function(*arguments, **keywords)
    except TypeError as error:  # `gymnasium.make` takes any keyword, and hands it on
        if unknown := next((name for name in keywords if f"unexpected keyword argument '{name}'" in str(error)), None):
            raise UserError(f"'{what}' takes no keyword '{unknown}'. Correct it under {key}.") from None
        raise
    if not all(hasattr(env, name) for name in ("observation_space", "action_space", "reset", "step")):
        raise UserError(
            f"'{what}' gave a {type(env).__name__}, which is no environment: "
            "one has observation_space, action_space, reset and step."
        )
    return old_gym.OldGymEnv(env) if old_gym.is_old_env(env) else env


def _create(env_id: str, options: dict[str, Any], render: bool) -> Any:
    make = partial(_call, env_id, "env.options", _factory(env_id))
    try:
        env = make(**options)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"{env_id} lacks a package. {error}") from None
    modes = (getattr(env, "metadata", None) or {}).get("render_modes") or ()
    if not render or getattr(env, "render_mode", None) is not None or "rgb_array" not in modes:
        return env
    try:
        drawing = make(**options | {"render_mode": "rgb_array"})
    except (TypeError, UserError):  # a factory need not take `render_mode`
        getattr(env, "unwrapped", env).render_mode = "rgb_array"
        return env
    env.close()
    return drawing


def make_gymnasium_env(env_id: str, settings: EnvSettings, render: bool = False) -> Any:
    """The environment inside its `env.wrappers`."""
    env = _create(env_id, settings.options, render)
    for reference, keywords in settings.wrapper_calls():
        env = _call(reference, "env.wrappers", import_object(reference), env, **keywords)
    return env


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, and then the environment."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


@cache
def _choose_mujoco_renderer() -> None:
    """MuJoCo's default needs a display. OSMesa comes first, since EGL is often installed without a driver."""
    if sys.platform != "linux" or os.environ.get("MUJOCO_GL"):
        return
    if backend := next((name for name in ("OSMesa", "EGL") if find_library(name)), None):
        os.environ["MUJOCO_GL"] = backend.lower()
    elif not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise UserError(
            "With no display, MuJoCo draws through OSMesa or EGL, and this machine has neither. "
            "Run `sudo apt install libosmesa6` or `sudo dnf install mesa-libOSMesa`."
        )


class GymGame(Game):
    def __init__(
        self, settings: EnvSettings, seed: int, render: bool, name: str | None = None,
        byte_grids: gym_spaces.ByteGrids | None = None,
    ) -> None:  # fmt: skip
        self._env = env = make_gymnasium_env(name or settings.id, settings, render)
        observations, actions = old_gym.converted(env.observation_space), old_gym.converted(env.action_space)
        self.action_space = gym_spaces.action_space(actions, settings.id)
        self.actions = self.action_space.outputs
        stacks = (layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.FrameStackObservation))
        is_stack = any(stack.observation_space == observations for stack in stacks)
        self.observer = self._observer = gym_spaces.observer(observations, settings, is_stack, byte_grids)
        self._seed: int | None = seed
        # Some environments sample their own spaces, whose generators `reset` does not seed.
        for space in (observations, actions):
            space.seed(seed)

    def reset(self) -> Array:
        result = self._env.reset(seed=self._seed)
        if self._seed is not None:
            if not old_gym.has_info(result):
                raise old_gym.mixed_interface("`reset` gives no (observation, info) pair")
            self._observer.check(result[0])
        self.observation, self._seed = result[0], None
        return self._observer.frame(self.observation)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        try:
            self.observation, reward, terminated, truncated, _ = self._env.step(action)
        except ValueError as error:
            if old_gym.FOUR_VALUES in str(error):
                raise old_gym.mixed_interface("`step` gives four values") from None
            raise
        return self._observer.frame(self.observation), float(reward), bool(terminated), bool(truncated)

    def _observed_picture(self) -> Array:
        for reader in self._observer.readers:
            if isinstance(reader, ImageReader):
                newest = reader.arranged(reader.pick(self.observation))[:, :, -1]
                return newest if newest.shape[2] == 3 else newest.mean(axis=2).astype(np.uint8)
            if isinstance(reader, GridReader) and reader.symbols:
                cells = reader.read(reader.pick(self.observation))
                return _PALETTE[cells @ (7 * np.arange(cells.shape[2]) + 1) % 256].astype(np.uint8)
        raise UserError("This environment draws no picture: it needs the render mode 'rgb_array'.")

    def render(self) -> Array:
        if getattr(self._env, "render_mode", None) != "rgb_array":
            return self._observed_picture()
        if "mujoco" in sys.modules:
            _choose_mujoco_renderer()
        return np.asarray(self._env.render())

    def frames_by_cell(self) -> list[list[Array | None]] | None:
        for layer in layers(self._env):
            if hasattr(type(layer), "observations_by_cell"):
                rows = layer.observations_by_cell()
                return [[None if seen is None else self._observer.frame(seen).copy() for seen in row] for row in rows]
            if isinstance(layer, gymnasium.ObservationWrapper | gymnasium.wrappers.FrameStackObservation):
                break  # the agent sees something else than the layers within this one give
        return None

    def warnings(self) -> list[str]:
        normalises = any(isinstance(layer, gymnasium.wrappers.NormalizeObservation) for layer in layers(self._env))
        return normalises * [
            "NormalizeObservation's statistics are not saved, so evaluation will see other numbers than training did. "
            "Remove it: the agent normalises its observations."
        ]

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def make_game(name: str, settings: EnvSettings, seed: int, render: bool) -> Game:
    return GymGame(settings, seed, render, name)
