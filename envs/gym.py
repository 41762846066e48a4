"""Gymnasium environments, and those of the `gym` package before it: making them, and stepping them in a batch."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from ctypes.util import find_library
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.envs import families, gym_spaces, protocols, tasks
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env, Game
from rlaunch.envs.observations import GridReader, ImageReader
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.wrappers import AfterStep, OwnRewards, WrapperState, layers, own_reward_layer

tasks.register()

_PALETTE = np.random.default_rng(0).integers(48, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    return "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _is_old_env(env: object) -> bool:
    """One of gym's, or one that kept gym's first interface when it was moved to Gymnasium's classes."""
    if "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env):
        return True
    return not isinstance(env, gymnasium.Wrapper) and not _takes_seed(env)


def _has_info(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)


def _mixed_interface(symptom: str) -> UserError:
    return UserError(
        f"This environment's {symptom}, as in the old gym package before version 0.26, but it is declared or wrapped "
        "as a newer one. Let `reset` return (observation, info) and `step` return (observation, reward, terminated, "
        "truncated, info). Or keep it a subclass of gym.Env, and name that class as `-e module:Class`."
    )


def _old_gym_registers(name: str) -> bool:
    """Whether `gym` has been imported and knows this id."""
    if "gym" not in sys.modules:
        return False
    registry = sys.modules["gym"].envs.registry
    return name in getattr(registry, "env_specs", registry)


class OldGymEnv(gymnasium.Env[Any, Any]):
    """An environment of the `gym` package behind Gymnasium's interface. Its `step` may give five values or four."""

    def __init__(self, env: Any) -> None:
        self.env = layer = env
        while layer is not None:
            if type(layer).__name__ == "PassiveEnvChecker":  # its checks use names that NumPy 2 has removed
                layer.checked_reset = layer.checked_step = layer.checked_render = True
            layer = vars(layer).get("env")
        self.observation_space = gym_spaces.converted(env.observation_space)
        self.action_space = gym_spaces.converted(env.action_space)
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {"render_modes": metadata.get("render_modes") or metadata.get("render.modes", [])}
        self.render_mode = getattr(env, "render_mode", None)
        self._takes_seed = _takes_seed(env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and not self._takes_seed and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(seed=seed) if self._takes_seed and seed is not None else self.env.reset()
        return result if _has_info(result) else (result, {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        inner = getattr(self.env, "unwrapped", self.env)
        if "mode" in inspect.signature(inner.render).parameters:
            return np.asarray(inner.render(mode="rgb_array"))
        inner.render_mode = "rgb_array"
        return np.asarray(self.env.render())

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _registered(name: str, env_id: str) -> str:
    """The id as Gymnasium spells it."""
    if (name.casefold().startswith("ale/") or "-ram" in name.casefold()) and protocols.atari_roms():
        importlib.import_module("ale_py")  # which registers them
    spelt = {known.casefold(): known for known in gymnasium.registry}.get(name.casefold(), name)
    if spelt not in gymnasium.registry and not any(known.startswith(f"{spelt}-v") for known in gymnasium.registry):
        known = {*gymnasium.registry, *families.known_ids(), *protocols.atari_ids()}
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
        if _old_gym_registers(name) and (module_name == "gym" or name not in gymnasium.registry):
            return partial(sys.modules["gym"].make, name)
    return partial(gymnasium.make, _registered(name, env_id), disable_env_checker=True)


def _unfit(env: Any) -> str | None:
    """What `env` is, if it is no environment for one agent."""
    name, classes = type(env).__name__, {kind.__name__ for kind in type(env).__mro__}
    actions = getattr(env, "action_space", None)
    if classes & {"VectorEnv", "VecEnv"} or (hasattr(env, "num_envs") and hasattr(env, "single_action_space")):
        return (
            f"a vector environment ({name}). Name one that gives a single environment: "
            "rlaunch steps env.batch copies of it in each worker."
        )
    if classes & {"AECEnv", "ParallelEnv", "MultiAgentEnv"} or callable(actions) or isinstance(actions, dict | list):
        return (
            f"a multi-agent environment ({name}). The built-in agents control one agent: "
            "add a wrapper to env.wrappers that plays the others."
        )
    if not all(hasattr(env, part) for part in ("observation_space", "action_space", "reset", "step")):
        return f"a {name}, which is no environment: one has observation_space, action_space, reset and step."
    return None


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
        if "must inherit from the gymnasium.Env" in str(error):
            raise UserError(f"'{what}' registers no gymnasium.Env. Name its class as `module:Class`.") from None
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise UserError(f"{what} lacks a package. {error}") from None
    except gymnasium.error.Error as error:
        raise UserError(f"Gymnasium cannot make '{what}': {error}") from None
    return OldGymEnv(env) if not _unfit(env) and _is_old_env(env) else env


def _create(env_id: str, options: dict[str, Any], render: bool) -> Any:
    make = partial(_call, env_id, "env.options", _factory(env_id))
    env = make(**options)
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


def _make(name: str, settings: EnvSettings, render: bool) -> tuple[Any, OwnRewards | None]:
    """The environment inside its `env.wrappers`, and the task's own rewards where wrappers may change them."""
    env, maker, own = _create(name, settings.options, render), settings.id, None
    calls = settings.wrapper_calls()
    while True:
        # What is not yet one agent's environment has no rewards of its own, until a wrapper makes it one.
        unfit = _unfit(env)
        if not (unfit or own) and settings.returns == "own" and (calls or own_reward_layer(env) is not env):
            own = OwnRewards(own_reward_layer(env))
        if not calls:
            break
        reference, keywords = calls.pop(0)
        try:
            env, maker = _call(reference, "env.wrappers", import_object(reference), env, **keywords), reference
        except (AssertionError, TypeError):  # with which Gymnasium's wrappers refuse what is no gymnasium.Env
            if not unfit:
                raise
            break
    if unfit:
        raise UserError(f"'{maker}' gives {unfit}")
    return env, own


def make_gymnasium_env(name: str, settings: EnvSettings) -> Any:
    """For the user's own loop. Its rewards add up to the return that rlaunch reports."""
    env, own = _make(name, settings, render=False)
    if own:
        AfterStep(env, own.in_place_of_wrapped)
    return env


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


def _only_number(value: Any) -> Any:
    if np.size(value) != 1 or np.asarray(value).dtype == object:
        raise UserError(
            f"This environment's `step` gives {str(value)[:60]} where one number is due, as a multi-agent or "
            "multi-objective one does. Add a wrapper to env.wrappers that gives one reward, and ends one episode."
        )
    return np.asarray(value).item()


class GymGame(Game):
    def __init__(
        self, name: str, settings: EnvSettings, seed: int, render: bool, byte_grids: gym_spaces.ByteGrids | None
    ) -> None:
        env, self._own_rewards = _make(name, settings, render)
        self.env = env
        observations, actions = gym_spaces.converted(env.observation_space), gym_spaces.converted(env.action_space)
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
        if self._own_rewards:
            self._own_rewards.total = 0.0
        result = self.env.reset(seed=self._seed)
        if self._seed is not None:
            if not _has_info(result):
                raise _mixed_interface("`reset` gives no (observation, info) pair")
            self._observer.check(result[0])
        self.observation, self._seed = result[0], None
        return self._observer.frame(self.observation)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        try:
            self.observation, reward, terminated, truncated, _ = self.env.step(action)
        except ValueError as error:
            if "expected 5, got 4" in str(error):
                raise _mixed_interface("`step` gives four values") from None
            raise
        try:
            reward, terminated, truncated = float(reward), bool(terminated), bool(truncated)
        except (TypeError, ValueError):
            reward, terminated, truncated = map(_only_number, (reward, terminated, truncated))
        return self._observer.frame(self.observation), reward, terminated, truncated

    def own_return(self) -> float | None:
        return self._own_rewards.total if self._own_rewards else None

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
        if getattr(self.env, "render_mode", None) != "rgb_array":
            return self._observed_picture()
        if "mujoco" in sys.modules:
            _choose_mujoco_renderer()
        return np.asarray(self.env.render())

    def frames_by_cell(self) -> list[list[Array | None]] | None:
        for layer in layers(self.env):
            if hasattr(type(layer), "observations_by_cell"):
                rows = layer.observations_by_cell()
                return [[None if seen is None else self._observer.frame(seen).copy() for seen in row] for row in rows]
            if isinstance(layer, gymnasium.ObservationWrapper | gymnasium.wrappers.FrameStackObservation):
                break  # the agent sees something else than the layers within this one give
        return None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class GymEnv(Env):
    """A batch whose wrappers share what they learn, as one vector wrapper would."""

    def __init__(
        self, name: str, settings: EnvSettings, seeds: Sequence[int], augment: Callable[[Array], Array] | None, *,
        render: bool, training: bool, state: dict[str, Any] | None, byte_grids: gym_spaces.ByteGrids | None = None,
    ) -> None:  # fmt: skip
        envs = [GymGame(name, settings, seed, render and slot == 0, byte_grids) for slot, seed in enumerate(seeds)]
        self._wrappers = WrapperState([one.env for one in envs], state, training)
        super().__init__(envs, settings.frames, settings.max_steps, augment)

    def wrapper_state(self) -> dict[str, Any]:
        return self._wrappers.read()

    def wrapper_state_if_moved(self) -> dict[str, Any] | None:
        return self._wrappers.read_if_due()
