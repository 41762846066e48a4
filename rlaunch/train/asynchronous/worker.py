"""An asynchronous worker: pulls weights, plays a rollout in a batch of environments, and pushes its gradient."""

from pathlib import Path

import torch

from rlaunch.algos.agent import Rollout
from rlaunch.algos.curiosity import whole_loss
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.devices import choose_device
from rlaunch.train.flat import FlatWeights
from rlaunch.train.overwrite import WeightCopy
from rlaunch.train.rollout.collector import Collector
from rlaunch.train.transport.messages import Gradient, Weights
from rlaunch.train.transport.sockets import ClientEnd, server_address
from rlaunch.train.tuning import tune_process


class Worker:
    def __init__(self, run: RunDir, profile: Profile, index: int) -> None:
        self._settings, self._index = profile.agent, index
        self._collector = Collector(run, profile, index, choose_device(run, profile))
        self._weights = FlatWeights(self._collector.agent)
        self._copy = WeightCopy(run, self._collector.agent, self._weights.values)
        self._end = ClientEnd(server_address(run, profile), run.token.require(), Weights)

    def _exchange(self, request: Gradient, gradient: memoryview | None) -> Weights:
        reminder = Gradient(self._index, request.serial)
        reply, payload = self._end.exchange((request, gradient), (reminder, None), self._collector.heart)
        self._copy.overwrite(torch.frombuffer(payload, dtype=torch.float32))
        return reply

    def _learn(self, rollout: Rollout) -> dict[str, float]:
        agent, player = self._collector.agent, self._collector.player
        loss, scalars = whole_loss(agent, rollout)
        self._weights.gradient.zero_()
        (loss * rollout.rewards.numel() if self._settings.reduction == "sum" else loss).backward()
        if not loss.isfinite():  # or one bad observation would poison the memory for good
            player.state = agent.initial_state(len(player.starts))
        return {name: value.item() for name, value in scalars.items()}

    def work(self) -> None:
        collector, reply = self._collector, self._exchange(Gradient(self._index, 0), None)
        tune_process()
        while True:
            buffer = collector.new_buffer()
            episodes = collector.play(buffer, buffer.steps_left, reply.step)
            rollout = buffer.rollout(collector.device)
            scalars = self._learn(rollout) | {"cpu_share": collector.cpu_share()}
            collector.heart.beat("learning")
            report = (rollout.rewards.numel(), episodes, scalars, collector.statistics.measure(rollout).tolist())
            request = Gradient(self._index, reply.serial + 1, reply.server, reply.version, *report)
            reply = self._exchange(request, self._weights.gradient.cpu().numpy().data)


def main(path: str, index: str) -> None:
    run = RunDir(Path(path))
    Worker(run, stored_profile(run), int(index)).work()
