"""The loop of PPO: all workers play a batch and learn from it in step, and the first also leads the run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import SynchronousAgent, Total, with_normalised_rewards
from rlaunch.algos.curiosity import whole_sample_loss, with_bonus
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.algos.rollout import Rollout
from rlaunch.config.schema import Profile
from rlaunch.config.stored import stored_profile
from rlaunch.runs.rundir import RunDir
from rlaunch.train.group import Group, GroupLost
from rlaunch.train.hardware import choose_device, set_mixed_precision, tune_process, uses_bfloat16
from rlaunch.train.leader import Leader, run_as_leader
from rlaunch.train.player import Collector
from rlaunch.train.transport import Report, leader_host
from rlaunch.train.weights import Annealing, Updater

# On a CPU, a minibatch goes through the network in parts, so that no layer's output outgrows the cache.
PART_VALUES = 2**22
REPORT_EVERY = 64


def minibatches(length: int, columns: range, count: int, seed: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Times and columns. Each environment gives every minibatch the same number of steps, in an order of its own."""
    orders = np.stack([np.random.default_rng([*seed, column]).permutation(length) for column in columns], 1)
    for times in torch.from_numpy(orders).tensor_split(count):
        yield times.flatten(), torch.arange(len(columns)).repeat(len(times))


class Prepared(NamedTuple):
    rollout: Rollout  # with the rewards that are learned from
    batch: object  # what the agent's `prepare` made of it
    scalars: dict[str, Tensor]
    measurement: Tensor  # of all the workers' rollouts, for `RunningStatistics`


def prepare(agent: SynchronousAgent, rollout: Rollout, statistics: RunningStatistics, total: Total) -> Prepared:
    """Any bonus is added before the rewards are normalised, so that it counts where there is no other reward."""
    agent.after_rollout(rollout, total)
    rollout, bonus = with_bonus(agent, rollout)
    measurement = statistics.measure(rollout)
    if statistics.size:
        statistics.add_rewards(total(measurement))
    rollout = with_normalised_rewards(agent, rollout)
    batch, scalars = agent.prepare(rollout, total)
    return Prepared(rollout, batch, scalars | bonus, measurement)


def run_epochs(
    updater: Updater, prepared: Prepared, group: Group, step: int, tick: Callable[[], object]
) -> Iterator[tuple[float, dict[str, float]]]:
    """Yields the norm of each minibatch's gradient and its scalars, once it is applied.

    The result is the same however the environments are divided among workers.
    """
    agent, gradient = updater.agent, updater.weights.gradient
    assert isinstance(agent, SynchronousAgent)
    length, width = prepared.rollout.rewards.shape
    columns = range(group.rank * width, (group.rank + 1) * width)
    part_size = 2**30 if gradient.is_cuda else max(PART_VALUES // agent.widest_layer, 16)
    for epoch in range(agent.epochs):
        for number, (times, envs) in enumerate(minibatches(length, columns, agent.minibatches, [step, epoch])):
            scalars: dict[str, float] = defaultdict(float)
            gradient.zero_()
            fitted = agent.before_minibatch(prepared.batch, times, envs, group.total)
            for part in zip(times.split(part_size), envs.split(part_size), strict=True):
                share = len(part[0]) / len(times)
                loss, terms = whole_sample_loss(agent, fitted, prepared.rollout, *part)
                (loss * (share / group.size)).backward()
                for name, term in terms.items():
                    scalars[name] += share * term.item()
                tick()
            if epoch == number == 0 and "ratio_error" in scalars:
                scalars["first_ratio_error"] = scalars["ratio_error"]
            yield updater.apply(group.total(gradient), step), scalars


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
        self._uses_bfloat16 = uses_bfloat16(profile.learner.precision, device, self._updater.agent)

    def _tick(self, activity: str) -> None:
        self._collector.heart.beat(activity)
        if self.leader:
            self.leader.report_and_save(may_finish=False)  # steps that were played are still learned from

    def _save(self) -> None:
        if self.leader:
            self.leader.save_if_behind()

    def _join(self) -> None:
        updater, optimizer = self._updater, self._updater.optimizer
        self._group.join(self._gpu)
        counters = torch.tensor([self.leader.tally.step if self.leader else 0, updater.updates, optimizer.age])
        annealing = torch.tensor(updater.annealing, dtype=torch.float64)
        self._group.copy_first(
            [counters, annealing, *updater.agent.state_dict().values(), *optimizer.tensors().values()]
        )
        self._step, updater.updates, optimizer.age = counters.tolist()
        updater.annealing = Annealing(*annealing.tolist())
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
        set_mixed_precision(agent, False)
        agent.before_rollout(self._augmentation)
        buffer = collector.new_buffer()
        while steps := min(buffer.steps_left, REPORT_EVERY):
            episodes = collector.play(buffer, steps, self._step)
            self._report(Report(steps * len(collector.player.starts), episodes, {"cpu_share": collector.cpu_share()}))
        prepared = prepare(agent, buffer.rollout(collector.device), collector.statistics, group.total)
        losses = defaultdict[str, list[float]](list)
        set_mixed_precision(agent, self._uses_bfloat16)
        for norm, terms in run_epochs(self._updater, prepared, group, self._step, lambda: self._tick("learning")):
            collector.heart.beat("learning")
            for name, value in terms.items():
                if math.isfinite(value):
                    losses[name].append(value)
            if self.leader:
                self.leader.logger.count(0, [], self.leader.note_update(norm, "the group"))
        # Only now, so that the epochs saw what the policy saw when it acted.
        collector.statistics.add_observations(prepared.measurement)
        group.copy_first([self._updater.weights.trainable])  # different CPUs round differently, and would drift apart
        # Every worker reports its losses: advantages are standardised over all, so one worker's share is biased.
        scalars = {name: fmean(values) for name, values in losses.items()}
        scalars |= {name: value.item() for name, value in prepared.scalars.items()}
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
