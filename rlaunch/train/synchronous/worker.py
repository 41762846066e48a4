"""A synchronous worker. All play a batch and learn from it in step; the first also leads the run."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import msgspec
import torch

from rlaunch.algos.agent import SynchronousAgent, with_normalised_rewards
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.devices import choose_device
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.precision import bfloat16_is_faster, mixed_precision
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
        self._updater = (
            self.leader.updater if self.leader else Updater(self._collector.agent, profile.optimizer, profile.steps)
        )
        self._group = Group(run, rank, leader_host(run, profile), lambda: self._tick("waiting"), self._save)
        self._gpu = str(torch.cuda.get_device_properties(0).uuid) if device == "cuda" else None
        self._augmentation, self._step = profile.training_env.augment, 0
        agent, precision = self._updater.agent, profile.learner.precision
        self._uses_bfloat16 = bfloat16_is_faster(agent) if precision == "auto" else precision == "bfloat16"

    def _tick(self, activity: str) -> None:
        self._collector.heart.beat(activity)
        if self.leader:
            self.leader.report_and_save(may_finish=False)  # steps that were played are still learned from

    def _save(self) -> None:
        if self.leader:
            self.leader.save_if_behind()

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
        assert isinstance(agent, SynchronousAgent)
        agent.before_rollout(self._augmentation)
        buffer = collector.new_buffer()
        while steps := min(buffer.steps_left, REPORT_EVERY):
            episodes = collector.play(buffer, steps, self._step)
            self._report(Report(steps * len(collector.player.starts), episodes, {"cpu_share": collector.cpu_share()}))
        rollout, statistics = buffer.rollout(collector.device), collector.statistics
        measurement = statistics.measure(rollout)
        if statistics.size:
            statistics.add_rewards(group.total(measurement))
        batch, bonus = agent.prepare(with_normalised_rewards(agent, rollout), group.total)
        epochs = run_epochs(
            self._updater, batch, rollout.rewards.shape, group, self._step, lambda: self._tick("learning")
        )
        losses = defaultdict[str, list[float]](list)
        with mixed_precision(agent, self._uses_bfloat16):
            for norm, terms in epochs:
                collector.heart.beat("learning")
                for name, value in terms.items():
                    if math.isfinite(value):
                        losses[name].append(value)
                if self.leader:
                    self.leader.logger.count(0, [], self.leader.note_update(norm, "the group"))
        statistics.add_observations(measurement)  # only now, so that the epochs saw what the policy saw when it acted
        group.copy_first([self._updater.weights.trainable])  # different CPUs round differently, and would drift apart
        # Every worker reports its losses: advantages are standardised over all, so one worker's share is biased.
        scalars = {name: fmean(values) for name, values in losses.items()}
        scalars |= {name: value.item() for name, value in bonus.items()}
        must_change = self._report(Report(scalars=scalars, wants_new_group=group.is_outdated()))
        if self.leader:
            self.leader.report_and_save()
        if must_change:
            raise GroupLost

    def train(self) -> None:
        while True:
            try:
                self._join()
                while True:
                    self._train_on_a_batch()
            except GroupLost:
                self._save()  # the new group starts from this checkpoint, so no step is lost


def _lead(run: RunDir, profile: Profile) -> int:
    worker = SynchronousWorker(run, profile, 0)
    assert worker.leader
    return worker.leader.lead(worker.train)


def main(path: str, rank: str) -> None:
    if rank == "0":
        run_as_leader(path, _lead)
    else:
        run = RunDir(Path(path))
        worker = SynchronousWorker(run, stored_profile(run), int(rank))
        tune_process()
        worker.train()
