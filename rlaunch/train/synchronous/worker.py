"""A synchronous worker. All play a batch and learn from it in step; the first also leads the run."""

from pathlib import Path

import msgspec
import torch

from rlaunch.algos.ppo import PPO
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.devices import choose_device
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.rollout.collector import Collector
from rlaunch.train.synchronous.epochs import run_epochs
from rlaunch.train.synchronous.group import Group, GroupLost
from rlaunch.train.transport.messages import Report
from rlaunch.train.transport.sockets import leader_host
from rlaunch.train.tuning import tune_process
from rlaunch.train.updater import Updater

REPORT_EVERY = 64


class SynchronousWorker:
    def __init__(self, run: RunDir, profile: Profile, rank: int) -> None:
        device = choose_device(run, profile)
        self.leader = Leader(run, profile, device) if rank == 0 else None
        self._collector = Collector(run, profile, rank, device, self.leader.agent if self.leader else None)
        self._updater = self.leader.updater if self.leader else Updater(self._collector.agent, profile.optimizer)
        self._group = Group(run, rank, leader_host(run, profile), lambda: self._tick("waiting"))
        self._gpu = str(torch.cuda.get_device_properties(0).uuid) if device == "cuda" else None
        self._randomises, self._step = profile.training_env.augment == "random", 0

    def _tick(self, activity: str) -> None:
        self._collector.heart.beat(activity)
        if self.leader:
            self.leader.tend(may_finish=False)  # steps that were played are still learned from

    def _join(self) -> None:
        optimizer = self._updater.optimizer
        self._group.join(self._gpu)
        counters = torch.tensor([self.leader.tally.step if self.leader else 0, optimizer.updates])
        self._group.copy_first([counters, *self._updater.agent.state_dict().values(), *optimizer.tensors().values()])
        self._step, optimizer.updates = counters.tolist()
        print(f"In a group of {self._group.size} from step {self._step:,}.")

    def _report(self, own: Report) -> bool:
        """Whether anyone has seen that the group must change."""
        reports = [msgspec.msgpack.decode(r, type=Report) for r in self._group.gather(msgspec.msgpack.encode(own))]
        self._step += sum(report.steps for report in reports)
        for report in reports:
            if self.leader:
                self.leader.logger.count(report.steps, report.episodes, report.scalars)
        self._tick("waiting")
        return any(report.wants_new_group for report in reports)

    def _train_on_a_batch(self) -> None:
        collector, agent, group = self._collector, self._updater.agent, self._group
        assert isinstance(agent, PPO)
        if self._randomises:
            agent.randomise()
        buffer = collector.new_buffer()
        while steps := min(buffer.steps_left, REPORT_EVERY):
            episodes = collector.play(buffer, steps, self._step)
            self._report(Report(steps * len(collector.player.starts), episodes, {"cpu_share": collector.cpu_share()}))
        batch, bonus = agent.prepare(buffer.rollout(collector.device), group.total)
        for norm, scalars in run_epochs(self._updater, batch, group, self._step, lambda: self._tick("learning")):
            collector.heart.beat("learning")
            if self.leader:
                self.leader.logger.count(0, [], scalars | self.leader.note_update(norm, "the group"))
        group.copy_first([self._updater.weights.trainable])  # unlike CPUs round differently, and would drift apart
        scalars = {name: value.item() for name, value in bonus.items()}
        must_change = self._report(Report(scalars=scalars, wants_new_group=group.is_outdated()))
        if self.leader:
            self.leader.tend()
        if must_change:
            raise GroupLost

    def train(self) -> None:
        while True:
            try:
                self._join()
                while True:
                    self._train_on_a_batch()
            except GroupLost:
                if self.leader and self.leader.logger.has_unsaved_steps:
                    self.leader.save()  # the new group starts from this checkpoint, so no step is lost


def _lead(run: RunDir, profile: Profile) -> int:
    peer = SynchronousWorker(run, profile, 0)
    assert peer.leader
    return peer.leader.lead(peer.train)


def main(path: str, rank: str) -> None:
    if rank == "0":
        run_as_leader(path, _lead)
    else:
        run = RunDir(Path(path))
        peer = SynchronousWorker(run, stored_profile(run), int(rank))
        tune_process()
        peer.train()
