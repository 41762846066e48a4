"""The loop of A3C and FeUdal: workers pull weights from a parameter server, play a rollout, and push a gradient."""

import math
import secrets
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.curiosity import whole_loss
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.algos.rollout import Rollout
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.machine.cores import usable_core_count
from rlaunch.runs.rundir import RunDir
from rlaunch.train.hardware import choose_device, tune_process
from rlaunch.train.heartbeat import Heart
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.player import Collector, RolloutBuffer
from rlaunch.train.transport import ClientEnd, Gradient, ServerEnd, Weights, server_address
from rlaunch.train.weights import FlatWeights, WeightCopy, batch_statistics

MIN_TURN_SECONDS = 1.0


class RolloutScheduler:
    """Which workers may play a rollout now.

    With more rollouts in flight than cores, each takes longer and its gradient is staler, for no gain in speed. So
    surplus workers queue, and they get fresh weights when their turn comes.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queue: dict[int, None] = {}
        self._playing: dict[int, float] = {}
        self._typical_seconds = 0.0

    def ask(self, worker: int, now: float) -> None:
        """The worker has ended its turn, if it had one. Asking again does not lose it its place."""
        if (began := self._playing.pop(worker, None)) is not None:
            self._typical_seconds += 0.1 * (now - began - self._typical_seconds)
        self._queue.setdefault(worker)

    def in_flight(self, now: float) -> int:
        """A worker that is long overdue may be dead or in a debugger, and does not count."""
        patience = max(MIN_TURN_SECONDS, 4 * self._typical_seconds)
        return sum(now - began < patience for began in self._playing.values())

    def grant(self, now: float) -> Iterator[int]:
        for worker in list(self._queue)[: max(self._limit - self.in_flight(now), 0)]:
            del self._queue[worker]
            self._playing[worker] = now
            yield worker


class Server:
    """Applies the workers' gradients as they arrive, and hands out the newest weights."""

    def __init__(self, run: RunDir, profile: Profile) -> None:
        self._leader, self._settings = Leader(run, profile), profile.server
        self._weights = self._leader.updater.weights
        self._statistics = RunningStatistics(self._leader.agent, profile.agent)
        self._batch_statistics = batch_statistics(self._leader.agent)
        size = max(self._weights.gradient.nbytes, 16 * self._statistics.size)
        self._end = ServerEnd(server_address(run, profile), run.token.require(), Gradient, size)
        self._scheduler = RolloutScheduler(
            profile.server.rollouts_in_flight or run.manifest().cores or usable_core_count()
        )
        self._heart = Heart(run, "ps", "cpu")
        # Gradients from before a restart were taken on weights that this server never had.
        self._incarnation = secrets.token_hex(4)
        self._askers: dict[int, tuple[bytes, int]] = {}
        self._sum, self._summed = torch.zeros_like(self._weights.gradient), 0

    def _add(self, gradient: Tensor, worker: int) -> dict[str, float]:
        """Half the rollouts in flight make an update, so that with any number a gradient is about two updates old."""
        leader, self._summed = self._leader, self._summed + 1
        self._sum.add_(gradient)
        wanted = self._settings.gradients_per_update or self._scheduler.in_flight(time.monotonic()) // 2
        if self._summed < wanted and math.isfinite(gradient.sum()):
            return {}
        norm = leader.updater.apply(self._sum.div_(self._summed), leader.tally.step)
        self._sum.zero_()
        self._summed = 0
        return leader.note_update(norm, f"worker-{worker}")

    def _apply(self, request: Gradient, payload: memoryview) -> None:
        leader = self._leader
        age = leader.tally.updates - request.version
        health: dict[str, float] = {"gradient_age": age, "stale_share": age > self._settings.max_gradient_age}
        if not health["stale_share"]:
            health |= self._add(torch.frombuffer(payload, dtype=torch.float32), request.worker)
        for kept, newest in zip(self._batch_statistics, request.batch_statistics, strict=False):
            if all(map(math.isfinite, newest)):
                kept.copy_(torch.tensor(newest).view_as(kept))
        if request.statistics:
            self._statistics.add(torch.tensor(request.statistics, dtype=torch.float64))
        leader.logger.count(request.steps, request.episodes, request.scalars | health)

    def _serve(self) -> None:
        tally = self._leader.tally
        while True:
            self._heart.beat()
            for sender, request, payload in self._end.receive(0.1):
                if payload and request.server == self._incarnation:
                    self._apply(request, payload)
                self._askers[request.worker] = (sender, request.serial)
                self._scheduler.ask(request.worker, time.monotonic())
            for worker in self._scheduler.grant(time.monotonic()):
                receiver, serial = self._askers[worker]
                header = Weights(serial, self._incarnation, tally.updates, tally.step)
                self._end.send(receiver, header, self._weights.values.numpy().data)
            self._leader.report_and_save()

    def work(self) -> int:
        return self._leader.lead(self._serve)


class Worker:
    def __init__(self, run: RunDir, profile: Profile, index: int) -> None:
        self._settings, self._index = profile.agent, index
        self._collector = Collector(run, profile, index, choose_device(run, profile))
        self._weights = FlatWeights(self._collector.agent)
        self._batch_statistics = batch_statistics(self._collector.agent)
        self._copy = WeightCopy(run, self._collector.agent, self._weights.values)
        self._end = ClientEnd(server_address(run, profile), run.token.require(), Weights)
        steps_each = (profile.workers or 1) * profile.training_env.batch * profile.agent.rollout
        self._earlier = deque[RolloutBuffer](maxlen=max(profile.replay.capacity // steps_each, 1))

    def _exchange(self, request: Gradient, gradient: memoryview | None) -> Weights:
        reminder = Gradient(self._index, request.serial)
        reply, payload = self._end.exchange((request, gradient), (reminder, None), self._collector.heart)
        self._copy.overwrite(torch.frombuffer(payload, dtype=torch.float32))
        return reply

    def _learn(self, rollout: Rollout) -> tuple[float, dict[str, float]]:
        """Takes the gradient, and gives the loss and the scalars to log."""
        loss, scalars = whole_loss(self._collector.agent, rollout)
        self._weights.gradient.zero_()
        (loss * rollout.rewards.numel() if self._settings.reduction == "sum" else loss).backward()
        return loss.item(), {name: value.item() for name, value in scalars.items()}

    def _push(self, before: Weights, **report: Any) -> Weights:
        """Gives the gradient that was taken on the weights `before`, and takes new ones."""
        self._collector.heart.beat("learning")
        request = Gradient(self._index, before.serial + 1, before.server, before.version, **report)
        request.batch_statistics = [buffer.flatten().tolist() for buffer in self._batch_statistics]
        return self._exchange(request, self._weights.gradient.cpu().numpy().data)

    def _replays(self, newest: RolloutBuffer, seed: int) -> Iterator[Rollout]:
        """`agent.replays` of the latest rollouts, at random. The workers keep `replay.capacity` steps between them."""
        if self._collector.agent.replayable and (count := self._settings.replays):
            self._earlier.append(newest)
            for index in np.random.default_rng(seed).integers(len(self._earlier), size=count):
                yield self._earlier[index].rollout(self._collector.device)

    def work(self) -> None:
        collector, reply = self._collector, self._exchange(Gradient(self._index, 0), None)
        tune_process()
        while True:
            buffer = collector.new_buffer()
            episodes = collector.play(buffer, buffer.steps_left, reply.step)
            rollout = buffer.rollout(collector.device)
            loss, scalars = self._learn(rollout)
            scalars["cpu_share"] = collector.cpu_share()
            steps, statistics = rollout.rewards.numel(), collector.statistics.measure(rollout).tolist()
            reply = self._push(reply, steps=steps, episodes=episodes, scalars=scalars, statistics=statistics)
            if not math.isfinite(loss):  # one bad observation must stay neither in the memory nor among the replays
                collector.player.state = collector.agent.initial_state(len(collector.player.starts))
                continue
            for earlier in self._replays(buffer, reply.version):
                self._learn(earlier)
                reply = self._push(reply)


def main(path: str, index: str | None = None) -> None:
    """A worker, or without an index the server."""
    if index is None:
        run_as_leader(path, lambda run, profile: Server(run, profile).work())
    else:
        run = RunDir(Path(path))
        Worker(run, stored_profile(run), int(index)).work()
