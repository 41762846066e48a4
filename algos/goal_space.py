"""FeUdal's latent states and goals, as the paper has them. Tensors are time-major.

A step's age is the number of steps since its episode began. It masks whatever belongs to an earlier episode.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos.losses import standardised
from rlaunch.algos.rollout import State
from rlaunch.algos.settings import AgentSettings, FeudalSettings


def episode_ages(starts: Tensor, previous: Tensor) -> Tensor:
    """Steps since the episode began `[T, B]`, given the age `[B]` of the step before."""
    ages = []
    for start in starts:
        previous = (previous + 1).masked_fill_(start, 0)
        ages.append(previous)
    return torch.stack(ages)


def window_weights(ages: Tensor, horizon: int) -> Tensor:
    """`[T, B, horizon, 1]`: 1 for each of a step's last `horizon` steps, oldest first, in its episode."""
    lags = torch.arange(horizon - 1, -1, -1, device=ages.device)
    return (ages.unsqueeze(-1) >= lags).unsqueeze(-1).float()


def windows(history: Tensor, horizon: int) -> Tensor:
    """`[N, B, D]` as its `[N - horizon + 1, B, D, horizon]` sliding windows."""
    return history.unfold(0, horizon, 1)


def window_sum(history: Tensor, weights: Tensor) -> Tensor:
    """For each of the last T steps of `history` `[horizon + T, B, D]`, the weighted sum of its window."""
    return (windows(history[1:], weights.shape[2]) @ weights).squeeze(-1)


@torch.no_grad()
def intrinsic_rewards(latents: Tensor, goals: Tensor, ages: Tensor, horizon: int) -> Tensor:
    """r_t = 1/c sum over i = 1..c of cos(s_t - s_{t-i}, g_{t-i}), as `[T, B]`.

    `latents` and unit `goals` are [horizon + T, B, D]. Terms from an earlier episode count as 0.
    """
    moves = latents[horizon:].unsqueeze(-2) - windows(latents[:-1], horizon).mT
    cosines = (normalize(moves, dim=-1) * windows(goals[:-1], horizon).mT).sum(-1)
    return (cosines * window_weights(ages - 1, horizon).squeeze(-1)).mean(-1)


def goal_alignment(latents: Tensor, goals: Tensor, ages: Tensor, horizon: int, least: float = 1e-12) -> Tensor:
    """cos(s_{t+c} - s_t, g_t) as `[T, B]`, with no gradient through s.

    `latents` and unit `goals` are [T+1, B, D] and `ages` [T+1, B]. Where the episode or the rollout
    ends within c steps, its last state stands for s_{t+c}. A move shorter than `least` counts in proportion.
    """
    last = len(ages) - 1
    ahead = torch.arange(1, horizon + 1, device=ages.device)[:, None]
    now = torch.arange(last, device=ages.device)
    later = now + ahead
    reachable = (later <= last)[..., None] & (ages[later.clamp(max=last)] >= ahead[..., None])
    target = (now[:, None] + reachable.sum(0)).unsqueeze(-1)
    moves = latents.detach().take_along_dim(target, 0) - latents[:-1].detach()
    return (normalize(moves, dim=-1, eps=least) * goals[:-1]).sum(-1)


class Outputs(NamedTuple):
    """Of one pass of FeUdal over T steps."""

    logits: Tensor  # [T, B, ...], the action distribution's parameters
    worker_features: Tensor
    manager_features: Tensor  # `ManagerLayout.features`
    latents: Tensor  # [horizon + T, B, goal_size], the state's history first
    goals: Tensor  # likewise, as the worker got them
    ages: Tensor  # [T, B]
    state: State  # a `FeudalState`, and with random goals also each environment's episode number


class ManagerLayout:
    """The manager's LSTM reads the latent state, and its pooled output at unit length is the goal."""

    def __init__(self, settings: FeudalSettings, percept_size: int) -> None:
        self.input_size = self.hidden_size = self.goal_size = settings.goal_size

    def goal_head(self) -> nn.Module:
        return nn.Identity()

    def inputs(self, percepts: Tensor, latents: Tensor) -> Tensor:
        return latents

    def features(self, pooled: Tensor, percepts: Tensor) -> Tensor:
        """What the losses need of the manager, with the pooled output first."""
        return pooled

    def judged_goals(self, outputs: Tensor) -> Tensor:
        """The goal head's outputs, as the transition policy gradient takes them."""
        return normalize(outputs, dim=-1)

    def penalty(self, outputs: Tensor) -> Tensor | float:
        return 0.0


class LatentSpace:
    """No loss of its own shapes the latent space, and the worker is paid the cosine between its moves and its goals."""

    gain = 1.0  # of the layer that makes latent states, at the start
    least_move = 1e-12  # for `goal_alignment`

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings

    def worker_rewards(self, out: Outputs) -> Tensor:
        """`[T, B]`, for following the goals up to each step."""
        feudal = self.settings.feudal
        return feudal.intrinsic_weight * intrinsic_rewards(out.latents, out.goals, out.ages, feudal.horizon)

    def worker_credit(self, game: Tensor, intrinsic: Tensor) -> Tensor:
        """The advantage of R + alpha R^I, from those of its two parts."""
        credit = self.settings.feudal.game_weight * game + intrinsic
        return standardised(credit) if self.settings.normalise_advantages else credit

    def losses(self, latents: Tensor, starts: Tensor) -> dict[str, Tensor]:
        return {}
