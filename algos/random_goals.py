"""FeUdal's exploration: for some stretches of an episode, the worker gets one random goal in place of the manager's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos.settings import FeudalSettings

DRAWS = 4093
_EPISODE_STRIDE = 97  # with a prime number of draws, episodes begin at every one in turn


class RandomGoals(nn.Module):
    """Training must see the goals that acting saw, so they are drawn once and looked up by episode and stretch."""

    share: Tensor
    _directions: Tensor
    _ranks: Tensor

    def __init__(self, settings: FeudalSettings) -> None:
        super().__init__()
        self._settings, generator = settings, torch.Generator().manual_seed(0)
        directions = normalize(torch.randn(DRAWS, settings.goal_size, generator=generator), dim=-1)
        # Only float32 travels with the weights, and of these three only the share ever changes.
        self.register_buffer("_directions", directions.half(), persistent=False)
        self.register_buffer("_ranks", torch.randperm(DRAWS, generator=generator), persistent=False)
        self.register_buffer("share", torch.tensor(settings.random_goals), persistent=False)

    def first_episodes(self, batch: int) -> Tensor:
        """`[B]`, a number for each game to count its episodes from."""
        return torch.randint(DRAWS, (batch,)).to(self._ranks)

    def anneal(self, updates: int) -> None:
        if half_life := self._settings.random_goal_half_life:
            self.share.fill_(self._settings.random_goals * 0.5 ** (updates / half_life))

    def forward(self, goals: Tensor, episodes: Tensor, ages: Tensor) -> Tensor:
        """`goals` and the result are `[T, B, D]`. `episodes` and the steps since they began are `[T, B]`."""
        draws = (episodes * _EPISODE_STRIDE + ages // self._settings.random_goal_steps) % DRAWS
        is_random = self._ranks[draws] + 0.5 < self.share * DRAWS
        return torch.where(is_random.unsqueeze(-1), self._directions[draws].float(), goals)
