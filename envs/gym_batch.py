"""Stepping Gymnasium environments as a batch: single ones in turn, and vector environments in one call."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes.util import find_library
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from rlaunch.common.errors import UserError
from rlaunch.envs import gym_spaces
from rlaunch.envs.base import Array, Step, random_legal
from rlaunch.envs.batch import Env, Game
from rlaunch.envs.gym import has_info, is_vector, make_wrapped, mixed_interface
from rlaunch.envs.observations import GridReader, ImageReader, Observer
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.wrappers import (
    STATISTICS,
    After,
    OwnRewards,
    WrapperState,
    layers,
    mask_in,
    mask_method,
    own_reward_layer,
    reward_threshold,
)

_NUMBERS = {bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64}
_PALETTE = np.random.default_rng(0).integers(48, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]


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


class _Observed(Game):
    """What a single environment and one of a vector environment's have in common."""

    env: Any
    observer: Observer
    mask: Any = None  # the latest, where it comes beside the observation

    def _read_spaces(
        self, observations: Any, actions: Any, has_mask: bool, settings: EnvSettings, grids: gym_spaces.ByteGrids | None
    ) -> None:
        observations = gym_spaces.converted(observations)
        self.action_space = gym_spaces.action_space(gym_spaces.converted(actions), settings.id)
        self.actions = self.action_space.outputs
        stacks = (layer for layer in layers(self.env) if isinstance(layer, gymnasium.wrappers.FrameStackObservation))
        self.observer = gym_spaces.observer(
            observations, self.action_space, settings, has_mask_apart=has_mask, byte_grids=grids,
            is_stack=any(stack.observation_space == observations for stack in stacks),
        )  # fmt: skip

    def _frame(self, observation: Any, mask: Any = None) -> Array:
        self.observation = observation
        if self.observer.takes_mask:
            self.mask = np.ones(self.actions, bool) if mask is None else mask
        return self.observer.frame(observation, self.mask)

    def _observed_picture(self) -> Array:
        for reader in self.observer.readers:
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
        picture = self.env.render()
        if is_vector(self.env) and picture is not None and getattr(picture, "ndim", 4) == 4:
            picture = picture[0]
        return self._observed_picture() if picture is None else np.asarray(picture)


class GymGame(_Observed):
    def __init__(
        self, env: Any, own: OwnRewards | None, seed: int, settings: EnvSettings, grids: gym_spaces.ByteGrids | None
    ) -> None:
        self.env, self.own, self._seed, self._settings, self._grids = env, own, seed, settings, grids
        self._ask_mask, self._has_begun = mask_method(env), False
        # Some environments sample their own spaces, whose generators `reset` does not seed.
        for space in (env.observation_space, env.action_space):
            gym_spaces.converted(space).seed(seed)

    def _mask_after(self, info: Any) -> Any:
        return self._ask_mask() if self._ask_mask else mask_in(info)

    def reset(self) -> Array:
        if self.own:
            self.own.total = 0.0
        result = self.env.reset(seed=None if self._has_begun else self._seed)
        if not self._has_begun:
            if not has_info(result):
                raise mixed_interface("`reset` gives no (observation, info) pair")
            has_mask, self._has_begun = bool(self._ask_mask) or mask_in(result[1]) is not None, True
            self._read_spaces(self.env.observation_space, self.env.action_space, has_mask, self._settings, self._grids)
            self.observer.check(result[0])
        return self._frame(result[0], self._mask_after(result[1]) if self.observer.takes_mask else None)

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        observation, reward, terminated, truncated, info = _outcomes([self.env], [action])[0]
        reward, terminated, truncated = map(_only_number, (reward, terminated, truncated))
        return self.frame_after(observation, terminated, info), reward, terminated, truncated

    def frame_after(self, observation: Any, terminated: bool, info: Any) -> Array:
        """An environment whose episode is over need not have a mask."""
        return self._frame(observation, self._mask_after(info) if self.observer.takes_mask and not terminated else None)

    def own_return(self) -> float | None:
        return self.own.total if self.own else None

    def frames_by_cell(self) -> list[list[Array | None]] | None:
        for layer in layers(self.env):
            if hasattr(type(layer), "observations_by_cell"):
                rows = layer.observations_by_cell()
                return [
                    [None if seen is None else self.observer.frame(seen, self.mask).copy() for seen in row]
                    for row in rows
                ]
            if isinstance(layer, gymnasium.ObservationWrapper | gymnasium.wrappers.FrameStackObservation):
                break  # the agent sees something else than the layers within this one give
        return None

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _outcomes(envs: Sequence[Any], actions: Sequence[Any]) -> list[Any]:
    try:
        outcomes = [env.step(action) for env, action in zip(envs, actions, strict=True)]
    except ValueError as error:
        if "expected 5, got 4" not in str(error):
            raise
        outcomes = [()]
    if len(outcomes[0]) != 5:
        raise mixed_interface("`step` gives four values")
    return outcomes


class _GymBatch(Env):
    """Its wrappers share what they learn, as one vector wrapper would."""

    def __init__(
        self, slots: Sequence[Any], made: Sequence[tuple[Any, OwnRewards | None]], settings: EnvSettings,
        augment: Callable[[Array], Array] | None, wrappers: WrapperState,
    ) -> None:  # fmt: skip
        self._made, self._wrappers = made, wrappers
        super().__init__(slots, settings.frames, settings.max_steps, augment)
        limits = [vars(layer).get("_max_episode_steps") for layer in layers(made[0][0]) if hasattr(layer, "__dict__")]
        spec = getattr(getattr(made[0][0], "unwrapped", None), "spec", None)
        self.episode_steps = min(filter(None, limits), default=getattr(spec, "max_episode_steps", None))

    def latest_observation(self, slot: int) -> Any:
        assert self.observer
        if self.observer.is_plain_vector:  # which went straight into the stack
            return self._stack[slot].reshape(self.observer.readers[0].shape).copy()
        return super().latest_observation(slot)

    def reward_threshold(self, play: Iterator[object]) -> float | None:
        env, own = self._made[0]
        return reward_threshold(own.layer if own else env, play)

    def wrapper_state(self) -> dict[str, Any]:
        return self._wrappers.read()

    def wrapper_state_if_moved(self) -> dict[str, Any] | None:
        return self._wrappers.read_if_due()


class _InTurn(_GymBatch):
    envs: Sequence[GymGame]
    observer: Observer

    def __init__(self, slots: Sequence[GymGame], settings: EnvSettings, *arguments: Any) -> None:
        super().__init__(slots, [(slot.env, slot.own) for slot in slots], settings, *arguments)
        self._inner = [slot.env for slot in slots]
        self._has_no_mask = settings.action_masks and not self.observer.mask

    def _advance(self, actions: Any) -> tuple[Any, Any, Any, Any]:
        observations, rewards, terminated, truncated, infos = zip(*_outcomes(self._inner, actions), strict=True)
        if not _NUMBERS.issuperset(map(type, rewards + terminated + truncated)):
            rewards, terminated, truncated = (tuple(map(_only_number, row)) for row in (rewards, terminated, truncated))
        if self._has_no_mask and infos[0] and mask_in(infos[0]) is not None:
            raise UserError("The `info` of `step` has an action mask. Give that of `reset` one too.")
        if self.observer.is_plain_vector:
            try:
                self._stack[:] = observations
            except ValueError:  # they have several axes
                self._stack[:] = [np.ravel(observation) for observation in observations]
        else:
            for slot, env in enumerate(self.envs):
                frame = env.frame_after(observations[slot], terminated[slot], infos[slot])
                self._stack[slot, ..., -self._width :] = frame
        return rewards, terminated, truncated, ()


class _Pool:
    """A vector environment, whichever way it begins its episodes.

    Gymnasium's default spends a step on each reset. That is avoided where one environment can be reset alone.
    """

    def __init__(self, env: Any, own: OwnRewards | None) -> None:
        self.env, self.own, self.size = env, own, int(env.num_envs)
        self._space = batch_space(env.single_observation_space, self.size)
        mode = (getattr(env, "metadata", None) or {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode, self._is_envpool = AutoresetMode(mode), hasattr(env, "async_reset")
        self.resets_alone = self._is_envpool or isinstance(env, AsyncVectorEnv) or self.mode is AutoresetMode.DISABLED
        self._ask_mask = mask_method(env)
        bare = env.unwrapped
        can_call = isinstance(bare, SyncVectorEnv | AsyncVectorEnv)
        if not self._ask_mask and can_call and all(bare.call("has_wrapper_attr", "action_masks")):
            self._ask_mask = lambda: bare.call("action_masks")

    def _take(self, observations: Any, info: dict[str, Any]) -> None:
        self.batch, self.info = observations, info
        self.masks = self._ask_mask() if self._ask_mask else mask_in(info)
        self._split: list[Any] | None = None
        self._restarted: dict[int, tuple[Any, Any]] = {}  # the observation and mask of those reset since

    def observation(self, index: int) -> Any:
        if index in self._restarted:
            return self._restarted[index][0]
        self._split = self._split or list(iterate(self._space, self.batch))
        return self._split[index]

    def mask(self, index: int) -> Any:
        if index in self._restarted:
            return self._restarted[index][1]
        return None if self.masks is None else self.masks[index]

    def reset(self, seed: int | None) -> None:
        # envpool's seeds are fixed when it is made.
        self._take(*self.env.reset(**{} if seed is None or self._is_envpool else {"seed": seed}))

    def reset_one(self, index: int) -> None:
        if self._is_envpool:
            observations, info = self.env.reset(np.array([index], np.int32))
            masks, space, row = mask_in(info), batch_space(self.env.single_observation_space, 1), 0
        else:
            observations, info = self.env.reset(options={"reset_mask": np.arange(self.size) == index})
            masks, space, row = self._ask_mask() if self._ask_mask else mask_in(info), self._space, index
        self._restarted[index] = list(iterate(space, observations))[row], None if masks is None else masks[row]

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._take(observations, info)
        if np.size(rewards) != self.size:
            _only_number(rewards[0])
        return np.ravel(rewards), np.ravel(terminated), np.ravel(truncated)


class _PoolSlot(_Observed):
    """One environment of a pool. While it `is_idle`, the pool's steps belong to no episode of ours."""

    def __init__(self, pool: _Pool, index: int, settings: EnvSettings, grids: gym_spaces.ByteGrids | None) -> None:
        self.env, self.pool, self.index = pool.env, pool, index
        spaces = pool.env.single_observation_space, pool.env.single_action_space
        self._read_spaces(*spaces, pool.masks is not None, settings, grids)
        self.observer.check(pool.observation(index))
        self.own_total, self.is_idle, self.has_ended, self.is_fresh = 0.0, False, False, True

    def latest_frame(self) -> Array:
        return self._frame(self.pool.observation(self.index), self.pool.mask(self.index))

    def final_frame(self) -> Array:
        """Of the episode that has just ended. Some pools have begun the next one already."""
        finals = self.pool.info.get("final_obs")
        if finals is None:
            return self.latest_frame()
        masks = mask_in(self.pool.info.get("final_info"))
        return self._frame(finals[self.index], None if masks is None else masks[self.index])

    def reset(self) -> Array:
        pool, self.own_total = self.pool, 0.0
        if self.is_fresh or (self.has_ended and pool.mode is AutoresetMode.SAME_STEP):
            self.is_idle = False
        elif pool.resets_alone:
            pool.reset_one(self.index)
        else:
            self.is_idle = True
        return self.latest_frame()

    def any_action(self, random: np.random.Generator) -> Any:
        """A legal one, as the environment takes it."""
        space = self.action_space
        assert space
        if space.kind == "box":
            return space.native(random.uniform(-1, 1, (1, space.outputs)))[0]
        mask = self.latest_frame()[-self.actions :] if self.observer.mask else np.ones(sum(space.choices))
        return space.native(random_legal(random, mask[None], () if space.kind == "discrete" else space.choices))[0]

    def own_return(self) -> float | None:
        return self.own_total if self.pool.own else None

    def close(self) -> None:
        if self.index == 0:
            self.env.close()


class _Pooled(_GymBatch):
    """Where a pool has more environments than the batch needs, the others are played at random.

    A slot that must wait for its pool to reset it gets steps with no reward, each of which is an episode of its own
    that is not reported. After a terminal state such a step terminates, and otherwise it is truncated, so the agent's
    values stay what they were.
    """

    envs: Sequence[_PoolSlot]
    observer: Observer

    def __init__(
        self, pools: Sequence[_Pool], count: int, seed: int, settings: EnvSettings, grids: Any, *arguments: Any
    ) -> None:
        self._pools, self._random = pools, np.random.default_rng(seed)
        self._slots = [_PoolSlot(pool, index, settings, grids) for pool in pools for index in range(pool.size)]
        super().__init__(self._slots[:count], [(pool.env, pool.own) for pool in pools], settings, *arguments)
        self.batch_multiple = pools[0].size if len(pools) > 1 or pools[0].size > count else 1
        self._spare, self._before = self._slots[count:], dict[int, Array]()
        self._was_terminal = [False] * count
        self._is_plain = self.observer.is_plain_vector and pools[0].mode is not AutoresetMode.SAME_STEP

    def _advance(self, actions: Any) -> tuple[Any, Any, Any, Any]:
        count, size = len(self.envs), self._pools[0].size
        actions = np.array(
            [*actions, *(slot.any_action(self._random) for slot in self._spare)] if self._spare else actions
        )
        outcomes = [pool.step(actions[number * size :][:size]) for number, pool in enumerate(self._pools)]
        rewards, over, cut_short = (np.concatenate(parts).tolist() for parts in zip(*outcomes, strict=True))
        for number, slot in enumerate(self._spare, count):
            if (over[number] or cut_short[number]) and slot.pool.mode is AutoresetMode.DISABLED:
                slot.pool.reset_one(slot.index)
        if self._is_plain:
            self._stack[:] = np.concatenate([pool.batch for pool in self._pools])[:count].reshape(count, -1)
        for number, slot in enumerate(self.envs):
            # The pool has spent this step on the reset that followed its last one.
            slot.is_fresh = slot.is_idle and slot.has_ended
            slot.has_ended = over[number] or cut_short[number]
            if slot.is_idle:
                rewards[number], over[number], cut_short[number] = 0.0, self._was_terminal[number], True
                self._stack[number] = self._before[number]
                continue
            self._was_terminal[number] = over[number]
            if slot.pool.own:
                slot.own_total += float(slot.pool.own.latest[slot.index])
            if not self._is_plain:
                self._stack[number, ..., -self._width :] = slot.final_frame() if slot.has_ended else slot.latest_frame()
        return rewards[:count], over[:count], cut_short[:count], ()

    def step(self, actions: Sequence[Any] | Array) -> Step:
        idle = {number for number, slot in enumerate(self.envs) if slot.is_idle}
        self._before = {number: self._stack[number].copy() for number in idle}
        step = super().step(actions)
        step.episodes[:] = [episode for episode in step.episodes if episode.slot not in idle]
        for number, pool in enumerate([] if self._pools[0].resets_alone else self._pools):
            own = self.envs[number * pool.size :][: pool.size]
            if all(slot.is_idle for slot in own):  # there is nothing to lose by resetting them all
                pool.reset(None)
                for place, slot in enumerate(own, number * pool.size):
                    slot.is_idle = False
                    self._stack[place] = np.tile(slot.latest_frame(), self.frames)
                self.observations[:] = self._augment(self._stack) if self._augment else self._stack
        return step


def make_batch(
    name: str, settings: EnvSettings, seeds: Sequence[int], augment: Callable[[Array], Array] | None, *,
    render: bool, training: bool, state: dict[str, Any] | None, byte_grids: gym_spaces.ByteGrids | None = None,
) -> Env:  # fmt: skip
    made: list[tuple[Any, OwnRewards | None]] = []
    count, is_pool = 0, False
    while count < len(seeds):
        env, own = make_wrapped(name, settings, render and not count, len(seeds) - count, seeds[count])
        singles = _singles(env, own, settings)
        made, is_pool = made + (singles or [(env, own)]), not singles
        count += env.num_envs if is_vector(env) else 1
    wrappers = WrapperState([one for env, _ in made for one in (env, *_inside(env))], state, training)
    if not is_pool:
        for env, _ in made[len(seeds) :]:
            env.close()
        slots = [GymGame(*pair, seed, settings, byte_grids) for pair, seed in zip(made, seeds, strict=False)]
        return _InTurn(slots, settings, augment, wrappers)
    pools = [_Pool(*pair) for pair in made]
    for number, pool in enumerate(pools):
        pool.reset(seeds[number * pool.size])
    return _Pooled(pools, len(seeds), seeds[0], settings, byte_grids, augment, wrappers)


def _inside(env: Any) -> Sequence[Any]:
    return env.unwrapped.envs if is_vector(env) and isinstance(env.unwrapped, SyncVectorEnv) else ()


def _singles(env: Any, own: OwnRewards | None, settings: EnvSettings) -> list[tuple[Any, OwnRewards | None]]:
    """The environments to step in turn, or none for a vector environment that is stepped in one call.

    A bare `SyncVectorEnv` would step them in turn too, with more work. An `AsyncVectorEnv` would keep the statistics
    of their normalisers in other processes, where they cannot be saved.
    """
    if not is_vector(env):
        return [(env, own)]
    inner = env.envs if type(env) is SyncVectorEnv else []
    if type(env) is AsyncVectorEnv and any(env.call("has_wrapper_attr", name)[0] for name in STATISTICS):
        env.close()
        inner = [make() for make in env.env_fns]
    sources = [(one, own_reward_layer(one) if settings.returns == "own" else one) for one in inner]
    return [(one, None if source is one else OwnRewards(source)) for one, source in sources]


class _FirstOf(gymnasium.Env[Any, Any]):
    """The first environment of a vector environment, for the user's own loop. Any others are played at random."""

    def __init__(self, pool: _Pool, settings: EnvSettings) -> None:
        self.env, self._pool, self._settings, self._random = pool.env, pool, settings, np.random.default_rng(0)
        self.observation_space, self.action_space = pool.env.single_observation_space, pool.env.single_action_space

    def _info(self) -> dict[str, Any]:
        return {} if self._pool.masks is None else {"action_mask": self._pool.mask(0)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._pool.reset(seed)
        self._others = [_PoolSlot(self._pool, index, self._settings, None) for index in range(1, self._pool.size)]
        return self._pool.observation(0), self._info()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        pool = self._pool
        rewards, over, cut_short = pool.step(
            np.array([action, *(slot.any_action(self._random) for slot in self._others)])
        )
        info = self._info() | ({"wrapped_reward": float(rewards[0])} if pool.own else {})
        has_ended = (over | cut_short).tolist()
        observation = pool.info["final_obs"][0] if has_ended[0] and "final_obs" in pool.info else pool.observation(0)
        for index in range(1, pool.size):
            if has_ended[index] and pool.mode is AutoresetMode.DISABLED:
                pool.reset_one(index)
        return (
            observation,
            float((pool.own.latest if pool.own else rewards)[0]),
            bool(over[0]),
            bool(cut_short[0]),
            info,
        )

    def close(self) -> None:
        self.env.close()


def make_gymnasium_env(name: str, settings: EnvSettings) -> Any:
    """A single environment for the user's own loop. Its rewards add up to the return that rlaunch reports."""
    env, own = make_wrapped(name, settings, render=False, count=1, seed=0)
    if not (singles := _singles(env, own, settings)):
        return _FirstOf(_Pool(env, own), settings)
    env, own = singles[0]
    if own:
        After(env, "step", own.in_place_of_wrapped)
    return env
