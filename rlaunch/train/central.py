"""The loop of R2D2 and V-trace (SEED RL, Espeholt et al. 2020): actors only play, and one learner does the rest.

The learner answers the actors in one thread and learns in another. Only the update runs in the second thread. It has
the trained weights to itself, and the actors are served from a copy.
"""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import Agent, ReplayAgent
from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.algos.rollout import Rollout, State, join_states
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Array, Episode
from rlaunch.envs.make import derive_seeds
from rlaunch.runs.records import TraceRequest
from rlaunch.runs.rundir import RunDir
from rlaunch.train.hardware import choose_device, set_mixed_precision, uses_bfloat16
from rlaunch.train.heartbeat import Heart
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.player import Choice, Policy, RolloutBuffer, learning_rewards
from rlaunch.train.replay import BatchSource, Queue, Replayed
from rlaunch.train.traced import TracedBackward, traces_gradient
from rlaunch.train.transport import Actions, Observed, ServerEnd, server_address
from rlaunch.train.weights import FlatWeights, WeightCopy

# An actor that has been silent for this long is not waited for, and gives up its exploration rates.
SILENT_SECONDS = 5.0
# The heart stops during a longer update, so that one that hangs is seen as a stall.
SLOW_UPDATE_SECONDS = 1.0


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
    """The learner's serving half: batches the actors' requests, keeps their recurrent states, and builds rollouts."""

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
            statistics = RunningStatistics(self._agent, self._agent.settings)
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
            self._epsilons = {actor: rates[place :: len(active)] for place, actor in enumerate(active)}
        self._active = active

    def _epsilons_of(self, actors: list[int], step: int) -> Array | None:
        agent = self._agent
        if not isinstance(agent, ReplayAgent) or agent.epsilon is None:
            return None
        evaluating, share = np.full(agent.evaluation_envs, agent.epsilon), agent.exploration_share(step)
        return np.concatenate([rates for actor in actors for rates in (evaluating, share * self._epsilons[actor])])

    @torch.inference_mode()
    def _choose(self, actors: list[int], step: int) -> None:
        streams = [self.streams[actor] for actor in actors]
        actions, outputs, state = self._policy.choose(
            np.concatenate([stream.observations for stream in streams]),
            np.concatenate([stream.starts for stream in streams]),
            join_states([stream.state for stream in streams]),
            self._epsilons_of(actors, step),
        )
        if not np.isfinite(outputs).all():  # or one bad observation would leave NaN in the memory for good
            state = tuple(part.nan_to_num(0, 0, 0) for part in state)
        for position, stream in enumerate(streams):
            own = slice(position * self._batch, (position + 1) * self._batch)
            stream.choice = Choice(actions[own], outputs[own], tuple(part[own] for part in state))

    def answer(self, step: int) -> list[tuple[bytes, Actions]]:
        self._note_active()
        if undecided := [actor for actor in self._waiting if self.streams[actor].choice is None]:
            self._choose(undecided, step)
        streams = [self.streams[actor] for actor in self._waiting]
        self._waiting.clear()
        return [(s.sender, Actions(s.serial, s.choice.actions.tolist(), step)) for s in streams if s.choice]


class Tracer:
    """A torch profiler trace of the updates, when `rlaunch profile --torch` asks for one.

    The profiler sees the thread that started it, so call `poll` in the one that learns.
    """

    def __init__(self, run: RunDir) -> None:
        self._requests, self._due = run.trace_request, 0.0
        self._active: tuple[Any, TraceRequest] | None = None

    def poll(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.5
        if self._active:
            (profiler, request), self._active = self._active, None
            profiler.stop()
            with suppress(OSError, RuntimeError):  # the command reports a missing file
                Path(request.path).parent.mkdir(parents=True, exist_ok=True)
                profiler.export_chrome_trace(request.path)
            self._requests.remove()
        elif wanted := self._requests.read():
            from torch.profiler import profile

            self._active = profile(record_shapes=True), wanted  # by default CUDA too, where there is any
            self._active[0].start()
            self._due = time.monotonic() + wanted.seconds


def on_device(rollout: Rollout, device: str) -> Rollout:
    """Through pinned memory, from which a GPU copies without holding this thread up."""

    def move(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    return Rollout._make(tuple(map(move, part)) if isinstance(part, tuple) else move(part) for part in rollout)


class Learner:
    def __init__(self, run: RunDir, profile: Profile) -> None:
        assert profile.seed is not None
        self._device, batch = choose_device(run, profile), profile.training_env.batch
        self._leader = leader = Leader(run, profile, self._device)
        agent = leader.agent
        set_mixed_precision(agent, uses_bfloat16(profile.learner.precision, self._device))
        served = make_agent(agent.spaces, profile.agent).to(self._device)
        self._served = WeightCopy(run, served, FlatWeights(served).values)
        self._served.overwrite(leader.updater.weights.values)
        seed = derive_seeds(1, profile.seed, leader.tally.step)[0]
        self._inference = Inference(served, batch, profile.learner.max_wait, seed)
        self._batches: BatchSource = Queue(profile.learner.batch)
        self._evaluating = batch
        if isinstance(agent, ReplayAgent):
            self._batches = replayed = Replayed(agent, profile, leader.frames)
            leader.keep_replay("learner", replayed.replay)
            self._evaluating = agent.evaluation_envs or batch
        self._statistics = RunningStatistics(agent, profile.agent)
        self._measured = torch.zeros(self._statistics.size, dtype=torch.float64)  # since the latest update began
        size = 2 * 4 * batch * torch.Size(agent.spaces.shape).numel()  # float32, and each may have a final observation
        self._end = ServerEnd(server_address(run, profile), run.token.require(), Observed, size)
        self._heart, self._tracer = Heart(run, "learner", self._device), Tracer(run)
        self._add_gradient = TracedBackward(self._backward) if traces_gradient(agent) else self._backward
        self._thread = ThreadPoolExecutor(1, "update", torch.set_flush_denormal, (True,))
        self._update: Future[tuple[float, dict[str, Tensor]]] | None = None
        self._update_began = 0.0
        self._done, self._signal_done = os.pipe()
        self._end.wake_on(self._done)

    def _backward(self, batch: Rollout) -> dict[str, Tensor]:
        loss, scalars = whole_loss(self._leader.agent, batch)
        loss.backward()
        return scalars

    def _learn(self, batch: Rollout, step: int) -> tuple[float, dict[str, Tensor]]:
        self._tracer.poll()
        updater, began = self._leader.updater, time.perf_counter()
        updater.weights.gradient.zero_()
        scalars = self._add_gradient(on_device(batch, self._device))
        norm = updater.apply(updater.weights.gradient, step)
        self._heart.add("learning", time.perf_counter() - began)
        return norm, scalars

    def _keep_learning(self) -> None:
        leader = self._leader
        if self._update and self._update.done():
            os.read(self._done, 1)
            (norm, scalars), self._update = self._update.result(), None
            self._served.overwrite(leader.updater.weights.values)
            self._batches.note_loss(scalars)
            logged = {name: value.item() for name, value in scalars.items()}
            leader.logger.count(0, [], logged | leader.note_update(norm, "a batch"))
        leader.report_and_save(may_save=self._update is None)
        if self._update is None and (batch := self._batches.take()):
            if self._measured.any():  # between updates, when no other thread reads the weights
                self._statistics.add(self._measured)
                self._measured.zero_()
            self._update, self._update_began = (
                self._thread.submit(self._learn, batch, leader.tally.step),
                time.monotonic(),
            )
            self._update.add_done_callback(lambda _: os.write(self._signal_done, b"."))

    def _count(self, steps: int, episodes: list[Episode]) -> None:
        """Where some environments evaluate, the score is theirs."""
        exploring = [episode.score for episode in episodes if episode.slot >= self._evaluating]
        scalars = {"exploring_return": fmean(exploring)} if exploring else {}
        self._leader.logger.count(steps, (e for e in episodes if e.slot < self._evaluating), scalars)

    def _serve_once(self) -> None:
        inference, is_held_back = self._inference, self._batches.is_ahead()
        wait = None if is_held_back else inference.seconds_to_wait()
        if wait != 0:
            for sender, request, payload in self._end.receive(0.1 if wait is None else wait):
                steps, rollout = inference.accept(sender, request, payload)
                if steps:
                    self._count(steps, request.episodes)
                if rollout:
                    stream = inference.streams[request.actor]
                    self._measured += stream.statistics.measure(rollout)
                    self._batches.add(stream, rollout)
        if not is_held_back and inference.seconds_to_wait() == 0:
            began = time.perf_counter()
            for receiver, actions in inference.answer(self._leader.tally.step):
                self._end.send(receiver, actions)
            self._heart.add("inference", time.perf_counter() - began)

    def _serve(self) -> None:
        try:
            while True:
                if self._update is None or time.monotonic() - self._update_began < SLOW_UPDATE_SECONDS:
                    self._heart.beat()
                self._serve_once()
                self._keep_learning()
        finally:
            self._thread.shutdown()  # half an update must not be saved

    def work(self) -> int:
        return self._leader.lead(self._serve)


def main(path: str) -> None:
    run_as_leader(path, lambda run, profile: Learner(run, profile).work())
