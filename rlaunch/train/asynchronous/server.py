"""The parameter server: applies the workers' gradients as they arrive, and hands out the newest weights."""

import math
import secrets
import time

import torch
from torch import Tensor

from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.config.schema import Profile
from rlaunch.machine.cores import usable_core_count
from rlaunch.runs.rundir import RunDir
from rlaunch.train.asynchronous.scheduler import RolloutScheduler
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.reporting.heartbeat import Heart
from rlaunch.train.transport.messages import Gradient, Weights
from rlaunch.train.transport.sockets import ServerEnd, server_address


class Server:
    def __init__(self, run: RunDir, profile: Profile) -> None:
        self._leader, self._settings = Leader(run, profile), profile.server
        self._weights = self._leader.updater.weights
        self._statistics = RunningStatistics(self._leader.agent, profile.agent.gamma)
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


def main(path: str) -> None:
    run_as_leader(path, lambda run, profile: Server(run, profile).work())
