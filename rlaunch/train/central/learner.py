"""The central learner (SEED RL, Espeholt et al. 2020): answers the actors in one thread and learns in another.

Only the update runs in the second thread. It has the trained weights to itself, and the actors are served from a copy.
"""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import fmean

import torch
from torch import Tensor

from rlaunch.algos.agent import ReplayAgent, Rollout
from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.networks import Encoder
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Episode
from rlaunch.envs.make import derive_seeds
from rlaunch.runs.rundir import RunDir
from rlaunch.train.central.batch_sources import BatchSource, Queue, Replayed
from rlaunch.train.central.inference import Inference
from rlaunch.train.central.tracing import Tracer
from rlaunch.train.devices import choose_device
from rlaunch.train.flat import FlatWeights
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.overwrite import WeightCopy
from rlaunch.train.reporting.heartbeat import Heart
from rlaunch.train.transport.messages import Observed
from rlaunch.train.transport.sockets import ServerEnd, server_address

# The heart stops during a longer update, so that one that hangs is seen as a stall.
SLOW_UPDATE_SECONDS = 1.0


def on_device(rollout: Rollout, device: str) -> Rollout:
    """Through pinned memory, from which a GPU copies without holding this thread up."""

    def move(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or device == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    return Rollout._make(tuple(map(move, part)) if isinstance(part, tuple) else move(part) for part in rollout)


def uses_bfloat16(profile: Profile, device: str) -> bool:
    if profile.learner.precision == "auto":
        return device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return profile.learner.precision == "bfloat16"


class Learner:
    def __init__(self, run: RunDir, profile: Profile) -> None:
        assert profile.seed is not None
        self._device, batch = choose_device(run, profile), profile.training_env.batch
        self._leader = leader = Leader(run, profile, self._device)
        agent = leader.agent
        for module in agent.modules():
            if isinstance(module, Encoder):
                module.mixed_precision = uses_bfloat16(profile, self._device)
        served = make_agent(agent.spaces, profile.agent).to(self._device)
        self._served = WeightCopy(run, served, FlatWeights(served).values)
        self._served.overwrite(leader.updater.weights.values)
        seed = derive_seeds(1, profile.seed, leader.tally.step)[0]
        self._inference = Inference(served, batch, profile.learner.max_wait, seed)
        self._batches: BatchSource = Queue(profile.learner.batch)
        self._evaluating = batch
        if isinstance(agent, ReplayAgent):
            self._batches = Replayed(agent, profile, leader.frames)
            self._evaluating = agent.evaluation_envs or batch
        self._statistics = RunningStatistics(agent, profile.agent.gamma)
        self._measured = torch.zeros(self._statistics.size, dtype=torch.float64)  # since the latest update began
        size = 2 * 4 * batch * torch.Size(agent.spaces.shape).numel()  # float32, and each may have a final observation
        self._end = ServerEnd(server_address(run, profile), run.token.require(), Observed, size)
        self._heart, self._tracer = Heart(run, "learner", self._device), Tracer(run)
        self._thread = ThreadPoolExecutor(1, "update", torch.set_flush_denormal, (True,))
        self._update: Future[tuple[float, dict[str, Tensor]]] | None = None
        self._update_began = 0.0
        self._done, self._signal_done = os.pipe()
        self._end.wake_on(self._done)

    def _learn(self, batch: Rollout, step: int) -> tuple[float, dict[str, Tensor]]:
        self._tracer.poll()
        updater, began = self._leader.updater, time.perf_counter()
        loss, scalars = whole_loss(updater.agent, on_device(batch, self._device))
        updater.weights.gradient.zero_()
        loss.backward()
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
