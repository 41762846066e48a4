"""FeUdal networks (Vezhnevets et al. 2017, arXiv 1703.01161).

A manager sets goals: directions in a latent state space. A worker is rewarded for following them.
The recurrent state keeps the last `horizon` steps of the manager, oldest first. A step's `age` is the
number of steps since its episode began; it masks whatever belongs to an earlier episode.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos import losses
from rlaunch.algos.agent import Agent, Rollout, State
from rlaunch.algos.distributions import ActionNoise
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces


class FeudalState(NamedTuple):
    worker_hidden: Tensor  # [B, memory]
    worker_cell: Tensor
    slot_hidden: Tensor  # [horizon, B, goal_size], like the next three
    slot_cell: Tensor
    latents: Tensor
    goals: Tensor
    age: Tensor  # [B], of the latest step


class Outputs(NamedTuple):
    logits: Tensor  # [T, B, ...], the action distribution's parameters
    worker_features: Tensor
    manager_features: Tensor
    latents: Tensor  # [horizon + T, B, goal_size], the state's history first
    goals: Tensor  # likewise
    ages: Tensor  # [T, B]
    state: FeudalState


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


def goal_alignment(latents: Tensor, goals: Tensor, ages: Tensor, horizon: int) -> Tensor:
    """cos(s_{t+c} - s_t, g_t) as `[T, B]`, with no gradient through s.

    `latents` and unit `goals` are [T+1, B, D] and `ages` [T+1, B]. Where the episode or the rollout
    ends within c steps, its last state stands for s_{t+c}.
    """
    last = len(ages) - 1
    ahead = torch.arange(1, horizon + 1, device=ages.device)[:, None]
    now = torch.arange(last, device=ages.device)
    later = now + ahead
    reachable = (later <= last)[..., None] & (ages[later.clamp(max=last)] >= ahead[..., None])
    target = (now[:, None] + reachable.sum(0)).unsqueeze(-1)
    moves = latents.detach().take_along_dim(target, 0) - latents[:-1].detach()
    return (normalize(moves, dim=-1) * goals[:-1]).sum(-1)


class FeUdal(Agent):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        goal_size, embedding = settings.feudal.goal_size, settings.feudal.embedding
        self.horizon = settings.feudal.horizon
        self.encoder = Encoder(spaces, settings)
        self.latent = orthogonal(nn.Linear(self.encoder.size, goal_size), 1.0)
        self.manager = nn.LSTMCell(goal_size, goal_size)
        self.manager_critic = orthogonal(nn.Linear(2 * goal_size, 1), 0.1)
        self.worker = Memory(self.encoder.size, settings.memory)
        self.action_embeddings = orthogonal(nn.Linear(settings.memory, spaces.actions * embedding), 0.1)
        self.goal_projection = orthogonal(nn.Linear(goal_size, embedding, bias=False), 1.0)
        self.worker_critics = orthogonal(nn.Linear(settings.memory, 2), 1.0)
        self.action_noise = ActionNoise(spaces, settings.initial_std)
        self.goal_outlet = nn.Identity()  # where `eval --goals` reads and replaces the goals

    def initial_state(self, batch: int) -> State:
        history = self.latent.weight.new_zeros(4, self.horizon, batch, self.latent.out_features)
        age = torch.full((batch,), -1, device=history.device)
        return *self.worker.initial_state(batch), *history, age

    def relative_rate(self, parameter: str) -> float:
        """A change in the goals also changes the worker's policy, so the manager may have to learn more slowly."""
        return self.settings.feudal.manager_rate if parameter.startswith(("latent.", "manager.")) else 1.0

    def _dilated(self, latents: Tensor, ages: Tensor, state: FeudalState) -> tuple[Tensor, Tensor]:
        """The slots' hidden and cell states `[horizon + T, B, D]`: step t continues step t - horizon.

        Any `horizon` steps in a row use different slots, so they go through the cell as one batch.
        """
        hidden, cell = [state.slot_hidden], [state.slot_cell]
        slot_is_used = (ages >= self.horizon).unsqueeze(-1)
        for inputs, keep in zip(latents.split(self.horizon), slot_is_used.split(self.horizon), strict=True):
            before = tuple((part[-1][: len(inputs)] * keep).flatten(0, 1) for part in (hidden, cell))
            new_hidden, new_cell = self.manager(inputs.flatten(0, 1), before)
            hidden.append(new_hidden.view_as(inputs))
            cell.append(new_cell.view_as(inputs))
        return torch.cat(hidden), torch.cat(cell)

    def forward(self, observations: Tensor, starts: Tensor, state: State) -> Outputs:
        before, horizon = FeudalState(*state), self.horizon
        ages = episode_ages(starts, before.age)
        weights = window_weights(ages, horizon)
        percepts = self.encoder(observations)

        new_latents = self.latent(percepts)
        slot_hidden, slot_cell = self._dilated(new_latents, ages, before)
        pooled = window_sum(slot_hidden, weights)
        latents = torch.cat([before.latents, new_latents])
        goals = torch.cat([before.goals, self.goal_outlet(normalize(pooled, dim=-1))])

        features, hidden, cell = self.worker(percepts, starts, before.worker_hidden, before.worker_cell)
        embeddings = self.action_embeddings(features).unflatten(-1, (self.spaces.actions, -1))
        direction = self.goal_projection(window_sum(goals.detach(), weights * (2 / horizon)))
        logits = self.action_noise((embeddings @ direction.unsqueeze(-1)).squeeze(-1))

        histories = (history[-horizon:] for history in (slot_hidden, slot_cell, latents, goals))
        after = FeudalState._make((hidden, cell, *histories, ages[-1]))
        return Outputs(logits, features, pooled, latents, goals, ages, after)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        outputs = self(observations[None], starts[None], state)
        return outputs.logits[0], outputs.state

    def _values(self, out: Outputs) -> tuple[Tensor, Tensor, Tensor]:
        """The manager's values, and the worker's of the game's and the intrinsic reward. Each is `[T, B]`."""
        manager_input = torch.cat([out.latents[self.horizon :], out.manager_features / self.horizon], -1)
        manager_values = self.manager_critic(manager_input).squeeze(-1)
        game_values, intrinsic_values = self.worker_critics(out.worker_features).unbind(-1)
        return manager_values, game_values, intrinsic_values

    def _critique(
        self, rollout: Rollout, intrinsic: Tensor, values: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The advantages and the loss of each of the three critics, in the order of `_values`."""
        settings, feudal = self.settings, self.settings.feudal
        gammas = (feudal.manager_gamma, settings.gamma, feudal.intrinsic_gamma)
        rewarded = [rollout, rollout, rollout.with_rewards(feudal.intrinsic_weight * intrinsic.detach())]
        if spliced := rollout.spliced():
            out = self(spliced.observations, spliced.starts, rollout.state)
            earned = intrinsic_rewards(out.latents, out.goals, out.ages, self.horizon)[spliced.finals]
            rewarded[2].rewards[rollout.truncated] = feudal.intrinsic_weight * earned.detach()
            critics = zip(rewarded, self._values(out), gammas, strict=True)
            rewarded = [own.bootstrapped(final[spliced.finals], gamma, detach=False) for own, final, gamma in critics]
        for own, own_values, gamma in zip(rewarded, values, gammas, strict=True):
            ends = (own.starts[1:], own.truncated)
            advantage = losses.advantages(own.rewards, own_values, *ends, gamma, settings.gae_lambda)
            through_finals = losses.bootstrap_loss(own.rewards, advantage, own.starts, gamma * settings.gae_lambda)
            yield advantage, losses.critic_loss(own_values, advantage) + through_finals

    def loss_terms(self, rollout: Rollout) -> dict[str, Tensor]:
        """Every loss and diagnostic, each a scalar."""
        settings, horizon = self.settings, self.horizon
        out: Outputs = self(rollout.observations, rollout.starts, rollout.state)
        goals = out.goals[horizon:]
        values = self._values(out)
        alignment = goal_alignment(out.latents[horizon:], goals, out.ages, horizon)
        # Action t is credited with the intrinsic reward of step t + 1, the first that it can affect.
        intrinsic = intrinsic_rewards(out.latents, out.goals, out.ages, horizon)[1:]
        advantages, value_losses = zip(*self._critique(rollout, intrinsic, values), strict=True)
        manager_advantage, game_advantage, intrinsic_advantage = advantages
        manager_value_loss, value_loss, intrinsic_value_loss = value_losses
        credit, manager_credit = game_advantage + intrinsic_advantage, manager_advantage
        if settings.normalise_advantages:
            credit, manager_credit = losses.standardised(credit), losses.standardised(manager_credit)
        policy_loss, entropy = losses.policy_loss_and_entropy(
            out.logits[:-1], rollout.actions, credit, self.action_distribution
        )
        return {
            "policy_loss": policy_loss,
            "entropy": entropy,
            "value_loss": value_loss,
            "intrinsic_value_loss": intrinsic_value_loss,
            "manager_loss": -(manager_credit * alignment).mean(),
            "manager_value_loss": manager_value_loss,
            "intrinsic_reward": intrinsic.mean(),
            "goal_spread": 1 - goals.detach().mean((0, 1)).norm(),
        }

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        settings, terms = self.settings, self.loss_terms(rollout)
        value_loss = terms["value_loss"] + terms["intrinsic_value_loss"] + terms["manager_value_loss"]
        total = (
            terms["policy_loss"]
            + settings.feudal.manager_weight * terms["manager_loss"]
            + settings.value_weight * value_loss
            - settings.entropy_weight * terms["entropy"]
        )
        return total, terms
