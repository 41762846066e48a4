"""Making a Gymnasium environment from an id or a factory, or one of the `gym` package behind its interface."""

import importlib
import inspect
import sys
import warnings
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from rlaunch.common.errors import UserError, suggest
from rlaunch.common.references import import_object
from rlaunch.envs import families, gym_spaces, protocols, tasks
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.wrappers import OwnRewards, own_reward_layer

tasks.register()


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    return "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _is_old_env(env: object) -> bool:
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
        return result if has_info(result) else (result, {})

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


def _envpool_factory(task: str) -> Any:
    envpool = importlib.import_module("envpool")
    if task not in envpool.list_all_envs():
        raise UserError(f"envpool has no task '{task}'. {suggest(task, envpool.list_all_envs())}")

    def make(num_envs: int = 1, seed: int = 0, **options: Any) -> Any:
        seeds = np.random.SeedSequence(seed).generate_state(num_envs) % 2**31
        warnings.filterwarnings("ignore", ".*precision lowered by casting")  # of envpool's own bounds
        return envpool.make_gymnasium(task, num_envs=num_envs, seed=seeds.tolist(), **{"num_threads": 1} | options)

    return make


def _factory(env_id: str) -> Any:
    """What makes `Id`, `module:Id` for an id that the module registers, or `module:factory`."""
    module_name, _, name = env_id.rpartition(":")
    if module_name == "envpool":
        return _envpool_factory(name)
    if module_name:
        if (factory := named_factory(env_id)) is not None:
            return factory
        if _old_gym_registers(name) and (module_name == "gym" or name not in gymnasium.registry):
            return partial(sys.modules["gym"].make, name)
    spec = gymnasium.registry.get(name := _registered(name, env_id))
    if spec and spec.entry_point is None:
        return partial(gymnasium.make_vec, name)
    return partial(gymnasium.make, name, disable_env_checker=True)


def is_vector(env: Any) -> bool:
    """One of Gymnasium's vector environments, or a pool of envpool's, which is one too."""
    return isinstance(env, gymnasium.vector.VectorEnv)


def _unfit(env: Any) -> str | None:
    """What `env` is, if it is no environment for one agent."""
    name, classes = type(env).__name__, {kind.__name__ for kind in type(env).__mro__}
    actions = getattr(env, "action_space", None)
    if "VecEnv" in classes or (hasattr(env, "single_action_space") and not is_vector(env)):
        return f"a vector environment ({name}) that is not Gymnasium's. Name one that is, or a single environment."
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
    return OldGymEnv(env) if not (_unfit(env) or is_vector(env)) and _is_old_env(env) else env


def _create(env_id: str, options: dict[str, Any], render: bool, count: int, seed: int) -> Any:
    factory = _factory(env_id)
    takes = inspect.signature(factory).parameters if callable(factory) else {}
    if size := next((name for name in ("num_envs", "n_envs") if name in takes), None):
        options = {size: count} | ({"seed": seed % 2**31} if "seed" in takes else {}) | options
    make = partial(_call, env_id, "env.options", factory)
    env = make(**options)
    modes = (getattr(env, "metadata", None) or {}).get("render_modes") or ()
    if not render or getattr(env, "render_mode", None) is not None or "rgb_array" not in modes:
        return env
    try:
        drawing = make(**options | {"render_mode": "rgb_array"})
    except (TypeError, UserError):  # a factory need not take `render_mode`
        bare = getattr(env, "unwrapped", env)
        for one in (bare, *(bare.envs if isinstance(bare, gymnasium.vector.SyncVectorEnv) else ())):
            getattr(one, "unwrapped", one).render_mode = "rgb_array"
        return env
    env.close()
    return drawing


def make_wrapped(
    name: str, settings: EnvSettings, render: bool, count: int, seed: int
) -> tuple[Any, OwnRewards | None]:
    """The environment inside its `env.wrappers`, and the task's own rewards where wrappers may change them.

    A factory of vector environments is asked for `count` of them, and given the `seed` if it takes one.
    """
    env, maker, own = _create(name, settings.options, render, count, seed), settings.id, None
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
            if is_vector(env):
                raise UserError(
                    f"'{maker}' gives a vector environment, which {reference} cannot wrap. "
                    "Take its like from gymnasium.wrappers.vector, or wrap each environment in your factory."
                ) from None
            if not unfit:
                raise
            break
    if unfit:
        raise UserError(f"'{maker}' gives {unfit}")
    return env, own
