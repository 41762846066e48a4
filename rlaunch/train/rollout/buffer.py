"""A rollout while it is being played."""

from collections.abc import Mapping

import numpy as np
import torch

from rlaunch.algos.agent import Rollout, State
from rlaunch.envs.base import Array


class RolloutBuffer:
    def __init__(self, length: int, observations: Array, starts: Array, state: State) -> None:
        self._observations = np.empty((length + 1, *observations.shape), observations.dtype)
        self._observations[0], self._starts = observations, [starts]
        self._steps: list[tuple[Array, ...]] = []
        self._finals: list[Array] = []
        with torch.inference_mode(False):  # training needs an ordinary tensor
            self._state = tuple(part.clone() for part in state)

    @property
    def steps_left(self) -> int:
        return len(self._observations) - len(self._starts)

    def add(
        self,
        actions: Array,
        outputs: Array,
        rewards: Array,
        truncated: Array,
        observations: Array,
        starts: Array,
        finals: Mapping[int, Array] | None = None,
    ) -> None:
        """What was chosen, and what came of it. `finals` are `Step.final_observations`."""
        if truncated.any():
            # Where an environment cannot give the final observation, the one before it stands in.
            before = self._observations[len(self._starts) - 1]
            self._finals += [(finals or {}).get(slot, before[slot]) for slot in np.flatnonzero(truncated).tolist()]
        self._observations[len(self._starts)] = observations
        self._starts.append(starts)
        self._steps.append((actions, rewards, truncated, outputs))

    def rollout(self, device: torch.device | str) -> Rollout:
        arrays = (self._observations, np.stack(self._starts), *map(np.stack, zip(*self._steps, strict=True)))
        observations, starts, actions, rewards, truncated, outputs = (torch.from_numpy(a).to(device) for a in arrays)
        state = tuple(part.to(device) for part in self._state)
        finals = torch.from_numpy(np.stack(self._finals)).to(device) if self._finals else None
        return Rollout(observations, starts, actions, rewards, truncated, state, outputs, final_observations=finals)
