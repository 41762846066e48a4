"""The base of an agent that owns its update, and a replay buffer for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlaunch.algos.agent import Agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import OptimizerSettings


class StandaloneAgent(Agent):
    """One process plays a rollout and hands it to `update`. Nothing but the agent itself changes its weights.

    A checkpoint holds the weights and buffers, and every other attribute that has a `state_dict` and a
    `load_state_dict`, such as an optimizer or a scheduler, alone or in a list or dict. A `ReplayBuffer` is saved when
    the run is stopped or finishes.
    """

    def begin_training(self, optimizer: OptimizerSettings) -> None:
        """Make what only training needs, such as optimizers and a replay buffer.

        The weights are loaded and on their device by now. `optimizer` is the profile's section of that name.
        """

    def update(self, rollout: Rollout, step: int) -> Mapping[str, Tensor | float]:
        """Learn from a new rollout, which ends at the run's `step`. Returns scalars to log, or none while it waits."""
        raise NotImplementedError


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
        self._device = rollout.rewards.device
        self._append([part.flatten(0, 1) for part in steps])

    def _append(self, parts: list[Tensor]) -> None:
        parts = [part[-self.capacity :].cpu() for part in parts]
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

    def contents(self) -> dict[str, Any]:
        """Views, since a copy might not fit in memory. The older steps come first."""
        oldest = self._added % self.capacity
        spans = (slice(oldest, len(self)), slice(oldest))
        return {"spans": [[column[span].numpy() for column in self._columns] for span in spans if self._columns]}

    def restore(self, contents: dict[str, Any]) -> None:
        """A smaller buffer keeps the latest steps."""
        for arrays in contents["spans"]:
            self._append(list(map(torch.from_numpy, arrays)))
