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
from rlaunch.train.traced import TracedBackward, traces_gradient
from rlaunch.train.transport import Report, leader_host
from rlaunch.train.weights import Annealing, Updater

# On a CPU, a minibatch goes through the network in parts, so that no layer's output outgrows the cache.
PART_VALUES = 2**22
REPORT_EVERY = 64


def minibatches(
    length: int, columns: range, count: int, seed: int, sequence: int = 1, epochs: int = 1
) -> Iterator[tuple[Tensor, Tensor]]:
    """Times and columns. Each environment gives every minibatch the same number of steps, in an order of its own.

    They come in runs of `sequence` steps that follow each other in one environment.
    """
    # The earlier columns are drawn too, so that an environment's order is the same whichever worker has it.
    draws = np.random.default_rng(seed).random((columns.stop, epochs, length // sequence))[columns.start :]
    times = torch.from_numpy(sequence * draws.argsort().transpose(1, 2, 0)[..., None] + np.arange(sequence))
    envs = torch.arange(len(columns))[:, None].expand(times.shape[1:])
    env_parts = [part.flatten() for part in envs.tensor_split(count)]
    for epoch in times:
        yield from zip(map(Tensor.flatten, epoch.tensor_split(count)), env_parts, strict=True)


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


class Epochs:
    """The passes over a batch, with the same result however the environments are divided among workers."""

    def __init__(self, updater: Updater) -> None:
        assert isinstance(updater.agent, SynchronousAgent)
        self._updater, self._agent = updater, updater.agent
        self._traced = TracedBackward(self._backward)
        self._is_traced = traces_gradient(updater.agent)

    def _backward(self, batch: tuple[object, Rollout, float], times: Tensor, columns: Tensor) -> dict[str, Tensor]:
        prepared, rollout, weight = batch
        loss, terms = whole_sample_loss(self._agent, prepared, rollout, times, columns)
        (loss * weight).backward()
        return terms

    def run(
        self, prepared: Prepared, group: Group, step: int, tick: Callable[[], object]
    ) -> Iterator[tuple[float, dict[str, float]]]:
        """Yields the norm of each minibatch's gradient and its scalars, once it is applied."""
        agent, gradient, sequence = self._agent, self._updater.weights.gradient, self._agent.sequence_length
        length, width = prepared.rollout.rewards.shape
        columns = range(group.rank * width, (group.rank + 1) * width)
        part_size = 2**30 if gradient.is_cuda else max(PART_VALUES // agent.widest_layer, 16)
        part_size = max(part_size // sequence, 1) * sequence
        backward = self._traced if self._is_traced and agent.traceable else self._backward
        batch = (prepared.batch, prepared.rollout._replace(final_observations=None), 0.0)
        for number, steps in enumerate(minibatches(length, columns, agent.minibatches, step, sequence, agent.epochs)):
            scalars: dict[str, float] = defaultdict(float)
            gradient.zero_()
            fitted, count = agent.before_minibatch(prepared.batch, *steps, group.total), steps[0].shape[0]
            parts = zip(*(index.split(part_size) for index in steps), strict=True) if count > part_size else [steps]
            for times, envs in parts:
                share = times.shape[0] / count
                if fitted is not batch[0] or share / group.size != batch[2]:
                    batch = (fitted, batch[1], share / group.size)
                for name, term in backward(batch, times, envs).items():
                    scalars[name] += share * term.item()
                tick()
            if number == 0 and "ratio_error" in scalars:
                scalars["first_ratio_error"] = scalars["ratio_error"]
            yield self._updater.apply(group.total(gradient), step), scalars


class SynchronousWorker:
    def __init__(self, run: RunDir, profile: Profile, rank: int) -> None:
        device = choose_device(run, profile)
        self.leader = Leader(run, profile, device) if rank == 0 else None
        self._collector = Collector(run, profile, rank, device, self.leader.agent if self.leader else None)
        self._updater = (
            self.leader.updater if self.leader else Updater(self._collector.agent, profile.optimizer, profile.steps)
        )
        self._epochs = Epochs(self._updater)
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
        for norm, terms in self._epochs.run(prepared, group, self._step, lambda: self._tick("learning")):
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
