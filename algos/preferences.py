"""Exploring by persistence: a game that has long paid nothing prefers some actions for a while, chosen at random.

Independent random actions cancel out, so they never bring a car up to speed or a chicken across a road. A preference
is added to the policy's logits, in acting and in learning alike, so the steps stay on-policy. Evaluation has none.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos.agent import Rollout, Total

MAX_GAMES = 4096  # the limit of `env.batch`
QUIET_STEPS = 512  # without a reward, after which a game begins to draw preferences
HELD_STEPS = 256  # on average; once rewards come, a preference fades over as many
ENOUGH_REWARDS = 5000  # new preferences get weaker as the run finds rewards, and end with this many
REWARDS_SEEN = "preferences.rewards_seen"  # its name among PPO's weights


class RandomPreferences(nn.Module):
    offsets: Tensor
    rewards_seen: Tensor

    def __init__(self, actions: int, deviation: float) -> None:
        super().__init__()
        self._deviation, self._quiet = deviation, torch.zeros(())
        self._next: Tensor | None = None
        self.register_buffer("offsets", torch.zeros(MAX_GAMES, actions), persistent=False)
        self.register_buffer("rewards_seen", torch.zeros(1, dtype=torch.float64))

    def forward(self, parameters: Tensor, games: Tensor | slice) -> Tensor:
        """The action distribution's parameters, as these games prefer them."""
        offsets = self.offsets[games]
        return parameters + functional.pad(offsets, (0, parameters.shape[1] - offsets.shape[1]))

    def observe(self, rollout: Rollout, total: Total) -> None:
        """Choose the preferences of the next rollout. This one's still hold while it is learned from."""
        (length, width), rewarded = rollout.rewards.shape, rollout.rewards != 0
        self.rewards_seen += total(rewarded.sum().double()[None])
        self._quiet = (self._quiet + length) * ~rewarded.any(0)
        held, is_quiet = self.offsets[:width], (self._quiet >= QUIET_STEPS)[:, None]
        kept_share = max(1 - length / HELD_STEPS, 0)
        drawn = torch.randn_like(held) * self._deviation * max(1 - self.rewards_seen.item() / ENOUGH_REWARDS, 0)
        while_quiet = torch.where(torch.rand_like(held[:, :1]) < kept_share, held, drawn)
        self._next = torch.where(is_quiet, while_quiet, held * kept_share)

    def begin_rollout(self) -> None:
        if self._next is not None:
            self.offsets[: len(self._next)] = self._next
