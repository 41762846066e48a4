"""Where a central learner's batches come from: straight from the actors, or through a replay buffer."""

from collections import deque
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rlaunch.algos.agent import ReplayAgent, Rollout, side_by_side, with_normalised_rewards
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Array
from rlaunch.train.central.replay import Replay


class BatchSource(Protocol):
    def add(self, source: object, rollout: Rollout) -> None:
        """Rollouts of one `source` follow each other without a gap."""

    def is_ahead(self) -> bool:
        """Whether the actors must wait for the learner."""

    def take(self) -> Rollout | None: ...

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        """Takes the scalars of the loss of the latest batch, and may add its own."""


class Queue:
    """Every rollout is learned from once, in batches of at least `batch` environments."""

    def __init__(self, batch: int) -> None:
        self._batch, self._rollouts, self._columns = batch, deque[Rollout](), 0

    def add(self, source: object, rollout: Rollout) -> None:
        self._rollouts.append(rollout)
        self._columns += rollout.actions.shape[1]

    def is_ahead(self) -> bool:
        return self._columns >= 2 * self._batch

    def take(self) -> Rollout | None:
        if self._columns < self._batch:
            return None
        taken, enough = [], self._columns - self._batch
        while self._columns > enough:
            taken.append(self._rollouts.popleft())
            self._columns -= taken[-1].actions.shape[1]
        return side_by_side(taken)

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        pass


def _in_sequence(rollouts: list[Rollout], length: int) -> Rollout:
    """The first `length` steps of rollouts that follow each other, without their observations."""
    first = rollouts[0]
    starts = torch.cat([first.starts[:1], *(rollout.starts[1:] for rollout in rollouts)])[: length + 1]
    parts = zip(*((r.actions, r.rewards, r.truncated, r.outputs) for r in rollouts), strict=True)
    actions, rewards, truncated, outputs = (torch.cat(part)[:length] for part in parts)
    return Rollout(torch.empty(0), starts, actions, rewards, truncated, first.state, outputs)


class Replayed:
    """Cuts each actor's play into overlapping sequences, and holds the replay ratio."""

    def __init__(self, agent: ReplayAgent, profile: Profile, frames: int) -> None:
        assert profile.seed is not None
        self._agent, self._settings = agent, profile.replay
        self._exploring, self._length = slice(agent.evaluation_envs, None), agent.burn_in + agent.settings.rollout
        self._batch, self._stride = profile.learner.batch, agent.settings.rollout
        self.replay = Replay(profile.replay, agent.spaces, frames, self._length, self._stride, profile.seed)
        self._recent: WeakKeyDictionary[object, list[tuple[Rollout, Array]]] = WeakKeyDictionary()
        self._last_frames: WeakKeyDictionary[object, Array] = WeakKeyDictionary()
        self._owed = 0.0  # steps to replay before the ratio is met
        self._added = self._replayed = 0

    def add(self, source: object, rollout: Rollout) -> None:
        rollout, recent = rollout.columns(self._exploring), self._recent.setdefault(source, [])
        places = self.replay.store(rollout, self._last_frames.get(source))
        self._last_frames[source] = places[-1]
        recent.append((rollout._replace(observations=torch.empty(0), final_observations=None), places))
        if self.replay.stored >= self._settings.warm_up:
            self._owed += self._settings.ratio * rollout.rewards.numel()
            self._added += rollout.rewards.numel()
        if len(recent) * self._stride >= self._length:
            sequence = _in_sequence([part for part, _ in recent], self._length)
            priorities = self._agent.first_priorities(with_normalised_rewards(self._agent, sequence))
            self.replay.add(sequence, [steps for _, steps in recent], priorities)
            del recent[0]

    def is_ahead(self) -> bool:
        return self._owed >= 2 * self._batch * self._stride and self.replay.has_sequences()

    def take(self) -> Rollout | None:
        if self._owed < self._batch * self._stride or not self.replay.has_sequences():
            return None
        self._owed -= self._batch * self._stride
        self._replayed += self._batch * self._stride
        return self.replay.sample(self._batch)

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        if "priorities" in scalars:
            self.replay.reprioritise(scalars.pop("priorities").cpu())
        scalars["replay_ratio"] = torch.tensor(self._replayed / self._added)
        scalars["replay_steps"] = torch.tensor(self.replay.stored)
