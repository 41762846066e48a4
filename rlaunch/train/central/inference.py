"""The learner's serving half: batches the actors' requests, keeps their recurrent states, and builds rollouts."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from rlaunch.algos.agent import Agent, ReplayAgent, Rollout, State, join_states
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.envs.base import Array
from rlaunch.train.rollout.buffer import RolloutBuffer
from rlaunch.train.rollout.player import Choice, Policy, learning_rewards
from rlaunch.train.transport.messages import Actions, Observed

# An actor that has been silent for this long is not waited for, and gives up its exploration rates.
SILENT_SECONDS = 5.0


@dataclass(eq=False)
class Stream:
    """One life of one actor."""

    life: int
    serial: int
    observations: Array
    starts: Array
    state: State
    buffer: RolloutBuffer
    statistics: RunningStatistics
    sender: bytes = b""
    choice: Choice | None = None  # the answer to request `serial`, once it is given
    heard_at: float = field(default_factory=time.monotonic)


class Played(NamedTuple):
    steps: int = 0
    rollout: Rollout | None = None


class Inference:
    def __init__(self, agent: Agent, batch: int, max_wait: float, seed: int) -> None:
        self._agent, self._batch, self._max_wait = agent, batch, max_wait
        self._policy = Policy(agent, seed)
        self.streams: dict[int, Stream] = {}
        self._waiting: dict[int, float] = {}
        self._active: list[int] = []
        self._epsilons: dict[int, Array] = {}

    def _new_buffer(self, observations: Array, starts: Array, state: State) -> RolloutBuffer:
        return RolloutBuffer(self._agent.settings.rollout, observations, starts, state)

    def _advance(self, stream: Stream, choice: Choice, request: Observed, observations: Array, finals: Array) -> Played:
        rewards = learning_rewards(np.array(request.rewards, np.float32), self._agent.settings)
        stream.serial, stream.choice = request.serial, None
        stream.observations, stream.starts = observations, np.array(request.ended)
        stream.state = self._agent.remember(choice.state, choice.actions, rewards)
        buffer, truncated = stream.buffer, np.array(request.truncated)
        by_slot = dict(zip(np.flatnonzero(truncated).tolist(), finals, strict=True)) if len(finals) else None
        buffer.add(choice.actions, choice.outputs, rewards, truncated, observations, stream.starts, by_slot)
        if buffer.steps_left:
            return Played(self._batch)
        stream.buffer = self._new_buffer(observations, stream.starts, stream.state)
        return Played(self._batch, buffer.rollout("cpu"))

    def accept(self, sender: bytes, request: Observed, payload: memoryview) -> Played:
        """A repeated request changes nothing. A new or restarted actor begins with an empty memory."""
        spaces, stream, played = self._agent.spaces, self.streams.get(request.actor), Played()
        received = np.frombuffer(payload, np.uint8 if spaces.is_image else np.float32).reshape(-1, *spaces.shape)
        observations, finals = received[: self._batch], received[self._batch :]
        is_known = stream is not None and stream.life == request.life
        if stream and is_known and stream.choice and request.serial == stream.serial + 1:
            played = self._advance(stream, stream.choice, request, observations, finals)
        elif stream and is_known and request.serial < stream.serial:
            return played
        elif not (stream and is_known and request.serial == stream.serial):
            starts, state = np.ones(self._batch, bool), self._agent.initial_state(self._batch)
            buffer = self._new_buffer(observations, starts, state)
            statistics = RunningStatistics(self._agent, self._agent.settings.gamma)
            stream = Stream(request.life, request.serial, observations, starts, state, buffer, statistics)
            self.streams[request.actor] = stream
        stream.sender, stream.heard_at = sender, time.monotonic()
        self._waiting.setdefault(request.actor, stream.heard_at)
        return played

    def seconds_to_wait(self) -> float | None:
        """Until a batch is due; None with no request. Half the actors make a batch, so that the rest play meanwhile."""
        if not self._waiting:
            return None
        if 2 * len(self._waiting) >= len(self._active):
            return 0
        return max(min(self._waiting.values()) + self._max_wait - time.monotonic(), 0)

    def _note_active(self) -> None:
        now, agent = time.monotonic(), self._agent
        active = sorted(a for a, s in self.streams.items() if a in self._waiting or now - s.heard_at < SILENT_SECONDS)
        if active != self._active and isinstance(agent, ReplayAgent) and agent.epsilon is not None:
            # Dealt out in turn, so that every actor has environments with both high and low rates.
            rates = agent.exploration_rates(len(active) * (self._batch - agent.evaluation_envs))
            evaluating = np.full(agent.evaluation_envs, agent.epsilon)
            self._epsilons = {a: np.concatenate([evaluating, rates[i :: len(active)]]) for i, a in enumerate(active)}
        self._active = active

    @torch.inference_mode()
    def _choose(self, actors: list[int]) -> None:
        streams = [self.streams[actor] for actor in actors]
        actions, outputs, state = self._policy.choose(
            np.concatenate([stream.observations for stream in streams]),
            np.concatenate([stream.starts for stream in streams]),
            join_states([stream.state for stream in streams]),
            np.concatenate([self._epsilons[actor] for actor in actors]) if self._epsilons else None,
        )
        if not np.isfinite(outputs).all():  # or one bad observation would leave NaN in the memory for good
            state = tuple(part.nan_to_num(0, 0, 0) for part in state)
        for position, stream in enumerate(streams):
            own = slice(position * self._batch, (position + 1) * self._batch)
            stream.choice = Choice(actions[own], outputs[own], tuple(part[own] for part in state))

    def answer(self, step: int) -> list[tuple[bytes, Actions]]:
        self._note_active()
        if undecided := [actor for actor in self._waiting if self.streams[actor].choice is None]:
            self._choose(undecided)
        streams = [self.streams[actor] for actor in self._waiting]
        self._waiting.clear()
        return [(s.sender, Actions(s.serial, s.choice.actions.tolist(), step)) for s in streams if s.choice]
