"""The batch of environments that an agent is trained on, and the interface of each one in it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlaunch.envs.base import ActionSpace, Array, Episode, Spaces, Step
from rlaunch.envs.observations import Observer


class Game:
    """One environment in a batch. Its frames are `[height, width, channels]` or `[features]`."""

    actions: int
    action_space: ActionSpace | None = None  # for actions other than 0 to `actions` - 1
    observer: Observer | None = None  # what makes a frame of an observation, where the two differ
    observation: Any = None  # the latest one before that; where this is None, `render` gives it
    lost_life = False  # whether learning is to take the latest step as an episode's last, though it goes on

    def reset(self) -> Array:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        """The frame, the reward, whether the episode terminated, and whether it was truncated."""
        raise NotImplementedError

    def render(self) -> Array:
        raise NotImplementedError

    def facts(self) -> dict[str, float]:
        """About the episode that has just ended."""
        return {}

    def visits(self) -> Array | None:
        """Steps spent so far in each cell of the environment's map, with -1 where there is no floor."""
        return None

    def add_visits(self, earlier: Array) -> None:
        """Takes over the `visits` of the environment that it replaces, after a restart or a resume."""

    def frames_by_cell(self) -> list[list[Array | None]] | None:
        """Where it draws a whole map: the frame from each cell, by rows, or None where there is no floor."""
        return None

    def own_return(self) -> float | None:
        """The episode's return so far, where wrappers may have changed the rewards that `step` gives."""
        return None

    def close(self) -> None:
        pass


class EmulatedGame(Game):
    """Its emulator would push Python out of the cache, so a batch emulates first and draws afterwards."""

    def emulate(self, action: Any) -> tuple[float, bool, bool]:
        """All of `step` but the frame."""
        raise NotImplementedError

    def frame(self) -> Array:
        raise NotImplementedError

    def step(self, action: Any) -> tuple[Array, float, bool, bool]:
        outcome = self.emulate(action)
        return self.frame(), *outcome


def _stepped(envs: Sequence[Any], actions: Sequence[Any]) -> Iterator[tuple[Array, float, bool, bool]]:
    if not isinstance(envs[0], EmulatedGame):
        return (env.step(action) for env, action in zip(envs, actions, strict=True))
    outcomes = [env.emulate(action) for env, action in zip(envs, actions, strict=True)]
    return ((env.frame(), *outcome) for env, outcome in zip(envs, outcomes, strict=True))


def drop_oldest_frame(stack: Array, width: int) -> None:
    """Makes room for a new frame in the last `width` places of the last axis."""
    if width > 16:
        stack[..., :-width] = stack[..., width:]
        return
    # One channel at a time: numpy is slow when its innermost loop is a few bytes long.
    for channel in range(stack.shape[-1] - width):
        stack[..., channel] = stack[..., channel + width]


class Env:
    """Steps a batch of environments, stacks their frames and keeps each episode's return.

    Observations come in one array that the next step overwrites.
    """

    metrics: tuple[str, ...] = ()  # the keys of its episodes' `facts`
    episode_steps: int | None = None  # the environment's own time limit
    batch_multiple = 1  # how many environments are stepped together, whether or not the batch has use for them

    def __init__(
        self,
        envs: Sequence[Game],
        frames: int,
        max_steps: int | None = None,
        augment: Callable[[Array], Array] | None = None,
    ) -> None:
        self.envs, self._max_steps, self._augment = envs, max_steps, augment
        first = [env.reset() for env in envs]
        self.frame_shape, self._width = first[0].shape, first[0].shape[-1]
        self.observer = observer = envs[0].observer
        self.frames = frames if (observer.wants_frames if observer else first[0].ndim == 3) else 1
        self._stack = np.stack([np.tile(frame, self.frames) for frame in first])
        self.observations = augment(self._stack) if augment else self._stack
        self.action_space = own = envs[0].action_space or ActionSpace.discrete(envs[0].actions)
        choices = own.choices if own.kind == "multi_discrete" else ()
        self.spaces = Spaces(
            self.observations.shape[1:], own.outputs, own.kind, choices, observer.parts if observer else (),
            masked=bool(observer and observer.mask),
        )  # fmt: skip
        self._scores, self._time = np.zeros(len(envs)), 0
        # By slot, the time at which its episode began, and that at which it is to be truncated.
        self._began, self._cuts = [0] * len(envs), [max_steps or math.inf] * len(envs)
        self._next_cut, self._staggered = self._cuts[0], set[int]()

    def stagger(self, steps: int) -> None:
        """Cuts first episodes off at even spaces within `steps`, and reports no score for those.

        Episodes of one length would otherwise stay in step, and each batch would show one part of them.
        """
        for slot in range(len(self.envs)):
            if 0 < (cut := self._time + steps * slot // len(self.envs)) < self._cuts[slot]:
                self._cuts[slot] = cut
                self._staggered.add(slot)
        self._next_cut = min(self._cuts)

    def _advance(self, actions: Any) -> tuple[Any, Any, Any, Any]:
        """Steps every environment, and writes its frame into the stack.

        By slot: the rewards, and whether it terminated, whether it was truncated, and whether it lost a life.
        """
        frames, rewards, terminated, truncated = zip(*_stepped(self.envs, actions), strict=True)
        for slot, frame in enumerate(frames):
            self._stack[slot, ..., -self._width :] = frame
        return rewards, terminated, truncated, [env.lost_life for env in self.envs]

    def step(self, actions: Sequence[Any] | Array) -> Step:
        """`actions` are `[batch, *spaces.action_shape]`."""
        count, stack = len(self.envs), self._stack
        if self.frames > 1:
            drop_oldest_frame(stack, self._width)
        given, over, cut_short, lost_life = self._advance(self.action_space.native(actions))
        rewards = np.array(given, float)
        self._scores += rewards
        self._time += 1
        step = Step(stack, rewards.astype(np.float32), np.zeros(count, bool), np.zeros(count, bool), [], {})
        if self._time >= self._next_cut or any(over) or any(cut_short) or any(lost_life):
            for slot in range(count):
                if over[slot] or cut_short[slot] or self._time >= self._cuts[slot]:
                    self._end_episode(step, slot, over[slot], cut_short[slot])
                elif lost_life and lost_life[slot]:
                    step.terminated[slot] = True
            self._next_cut = min(self._cuts)
        if self._augment:
            step = step._replace(observations=self._augment(stack))
        self.observations = step.observations
        return step

    def _end_episode(self, step: Step, slot: int, over: bool, cut_short: bool) -> None:
        env = self.envs[slot]
        (step.terminated if over else step.truncated)[slot] = True
        if over or cut_short or slot not in self._staggered:
            step.episodes.append(Episode(slot, self.score(slot), self._time - self._began[slot], env.facts()))
        self._staggered.discard(slot)
        self._scores[slot], self._began[slot] = 0, self._time
        self._cuts[slot] = self._time + (self._max_steps or math.inf)
        if not over:
            final = self._stack[slot, None].copy()
            step.final_observations[slot] = (self._augment(final) if self._augment else final)[0]
        first = env.reset()
        self._stack[slot] = np.tile(first, self.frames) if self.frames > 1 else first

    def random_actions(self, random: np.random.Generator) -> Array:
        """A legal action for each environment."""
        return self.spaces.random_actions(random, len(self.envs), self.observations)

    def reward_threshold(self, play: Iterator[object]) -> float | None:
        """The return at which the task counts as solved. `play` steps this batch, in case that is needed."""
        return None

    def score(self, slot: int) -> float:
        """The return so far of the episode that is under way."""
        own = self.envs[slot].own_return()
        return float(self._scores[slot]) if own is None else own

    def wrapper_state(self) -> dict[str, Any]:
        """What wrappers such as `NormalizeObservation` have learned, as plain values for `make_env(state=...)`."""
        return {}

    def wrapper_state_if_moved(self) -> dict[str, Any] | None:
        """The same, but only when it is worth saving again. It is cheap enough to ask at each step."""
        return None

    def latest_observation(self, slot: int) -> Any:
        """As the environment itself gives it, before any preprocessing."""
        if self.observer is None:
            return self._stack[slot, ..., -self._width :].copy()
        env = self.envs[slot]
        return env.render() if env.observation is None else env.observation

    def close(self) -> None:
        for env in self.envs:
            env.close()
