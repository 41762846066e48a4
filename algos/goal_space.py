"""The mathematics of FeUdal's latent states and goals, as pure functions of time-major tensors.

A step's age is the number of steps since its episode began. It masks whatever belongs to an earlier episode.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

STEP_LENGTH = 0.05  # how far apart `distance_loss` puts the latent states of two steps in a row
NEIGHBOURHOOD = 3 * STEP_LENGTH  # the width of the kernel with which `novelty` counts a state's neighbours
NOVELTY_SAMPLE = 256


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


@torch.no_grad()
def progress_rewards(latents: Tensor, goals: Tensor, ages: Tensor, horizon: int) -> Tensor:
    """r_t = (s_t - s_{t-1}) . (the mean of g_{t-c} to g_{t-1}), in steps. Shapes are as for `intrinsic_rewards`."""
    moves = (latents[horizon:] - latents[horizon - 1 : -1]) / STEP_LENGTH
    pooled = (windows(goals[:-1], horizon) @ window_weights(ages - 1, horizon)).squeeze(-1) / horizon
    return (moves * pooled).sum(-1).clamp(-1, 1)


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


def distance_loss(latents: Tensor, starts: Tensor) -> Tensor:
    """Pushes states apart, and pulls those that are one step apart to within `STEP_LENGTH`.

    A distance between latent states then counts the steps between them, so that a direction means the same all
    along a way. `latents` are [T+1, B, D] and `starts` [T+1, B].
    """
    steps = (latents[1:] - latents[:-1]).norm(dim=-1) / STEP_LENGTH
    too_long = ((steps - 1).relu().square() * ~starts[1:]).mean()
    # States of the next game, of another time, and of both.
    others = torch.stack([latents.roll(1, 1), latents.flip(0), latents.flip(0).roll(2, 1)])
    return too_long - (1 + (latents - others).norm(dim=-1) / STEP_LENGTH).log().mean()


@torch.no_grad()
def novelty(latents: Tensor) -> Tensor:
    """`[T, B]`: how much less crowded each of the states `[T, B, D]` is than they are on average, in nats."""
    states = latents.flatten(0, 1)
    sample = states[:: 1 + len(states) // NOVELTY_SAMPLE]
    crowding = (-torch.cdist(states, sample).square() / (2 * NEIGHBOURHOOD**2)).exp().sum(1).add(1).log()
    return (crowding.mean() - crowding).view(latents.shape[:2])
