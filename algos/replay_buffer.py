"""Uniform replay of single steps, for an agent that owns its update."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlaunch.algos.agent import Rollout


class Transitions(NamedTuple):
    """N steps. A step that a time limit cut off is not `terminated`, and has its own final observation."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminated: Tensor


class ReplayBuffer:
    """Holds the latest `capacity` steps in the computer's main memory, and gives samples on the rollouts' device."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._added = int(capacity), 0
        if self.capacity < 1:
            raise ValueError(f"A ReplayBuffer's capacity must be at least 1, not {capacity}.")
        self._columns: list[Tensor] = []
        self._device = torch.device("cpu")

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rollout: Rollout) -> None:
        steps = Transitions(
            rollout.observations[:-1], rollout.actions, rollout.rewards, rollout.next_observations(), rollout.terminated
        )
        parts, self._device = [part.flatten(0, 1)[-self.capacity :].cpu() for part in steps], rollout.rewards.device
        # The system gives the pages only as they are filled.
        self._columns = self._columns or [part.new_empty(self.capacity, *part.shape[1:]) for part in parts]
        slots = (self._added + torch.arange(len(parts[0]))) % self.capacity
        for column, part in zip(self._columns, parts, strict=True):
            column.index_copy_(0, slots, part)
        self._added += len(slots)

    def sample(self, count: int) -> Transitions:
        """With replacement."""
        if not len(self):
            raise ValueError("The ReplayBuffer is empty. Add a rollout before sampling.")
        slots = torch.randint(len(self), (count,))
        return Transitions(*(column.index_select(0, slots).to(self._device) for column in self._columns))
