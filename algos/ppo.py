"""PPO (Schulman et al. 2017, arXiv 1707.06347) with no memory, as Procgen's baseline has it.

Statistics of the whole batch go through `total`, which sums a tensor over all workers.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos import losses
from rlaunch.algos.agent import Agent, Rollout, State
from rlaunch.algos.curiosity import curiosity_of
from rlaunch.algos.networks import Encoder, orthogonal
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces

Total = Callable[[Tensor], Tensor]
MAX_SCALED_REWARD = 10
CLEAN_SHARE = 0.1
CURIOSITY_COLUMNS = 4


class Batch(NamedTuple):
    """A rollout and, as `[T, B]`, what every epoch needs of the policy that played it."""

    rollout: Rollout
    log_probabilities: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor


def moments(values: Tensor) -> Tensor:
    """The count, the sum and the sum of squares, which add up over workers."""
    values = values.double()
    return torch.stack([values.new_tensor(values.numel()), values.sum(), values.square().sum()])


def mean_and_deviation(sums: Tensor) -> tuple[float, float]:
    count, total, squares = sums.tolist()
    return total / count, max(squares / count - (total / count) ** 2, 0) ** 0.5


def _gathered(observations: Tensor, times: Tensor, columns: Tensor) -> Tensor:
    """`observations[times, columns]`, which would copy byte by byte and take ten times as long."""
    rows = times * observations.shape[1] + columns
    return observations.flatten(0, 1).index_select(0, rows.to(observations.device))


class PPO(Agent):
    return_moments: Tensor

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.encoder = Encoder(spaces, settings)
        self.policy = orthogonal(nn.Linear(self.encoder.size, spaces.actions), 0.01)
        self.critic = orthogonal(nn.Linear(self.encoder.size, 1), 0.1)
        self.register_buffer("return_moments", torch.zeros(3, dtype=torch.float64))
        self._returns: Tensor | float = 0.0
        self._random_kernel: Tensor | None = None

    def randomise(self) -> None:
        """The `random` augmentation (Lee et al. 2020): a fresh convolution for the next batch, or at times none."""
        channels = self.spaces.shape[-1]
        kernel = nn.init.xavier_normal_(self.policy.weight.new_empty(channels, channels, 3, 3))
        self._random_kernel = None if torch.rand(()) < CLEAN_SHARE else kernel
        self.traceable = False

    def _features(self, observations: Tensor, clean: bool = False) -> Tensor:
        normalised = self.encoder.normaliser(observations)
        if self._random_kernel is not None and not clean:
            normalised = functional.conv2d(normalised.permute(0, 3, 1, 2), self._random_kernel, padding=1)
            normalised = normalised.permute(0, 2, 3, 1)
        return self.encoder.encode(normalised)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """The value follows the logits, which saves a second pass over the batch."""
        features = self._features(observations)
        return torch.cat([self.policy(features), self.critic(features)], -1), state

    def _scaled(self, rollout: Rollout, total: Total) -> Tensor:
        """Rewards over the deviation of all discounted returns so far."""
        returns = torch.empty_like(rollout.rewards)
        for t, rewards in enumerate(rollout.rewards):
            returns[t] = self._returns = self.settings.gamma * self._returns * ~rollout.starts[t] + rewards
        if (sums := total(moments(returns))).isfinite().all():
            self.return_moments += sums
        self._returns = returns[-1].nan_to_num(0, 0, 0)
        deviation = mean_and_deviation(self.return_moments)[1] if self.return_moments[0] else 1
        return (rollout.rewards / (deviation + 1e-8)).clamp(-MAX_SCALED_REWARD, MAX_SCALED_REWARD)

    @torch.no_grad()
    def prepare(self, rollout: Rollout, total: Total) -> tuple[Batch, dict[str, Tensor]]:
        assert rollout.outputs is not None
        settings, scalars = self.settings, dict[str, Tensor]()
        logits, values = rollout.outputs[..., :-1], rollout.outputs[..., -1]
        last_values = self.critic(self._features(rollout.observations[-1])).T
        if curiosity := curiosity_of(self):
            parts = torch.arange(values.shape[1], device=values.device).split(CURIOSITY_COLUMNS)
            errors = torch.cat([curiosity(rollout.columns(part))[0] for part in parts], 1)
            rollout, scalars = curiosity.reward(rollout, errors)
        rewards = self._scaled(rollout, total) if settings.ppo.scale_rewards else rollout.rewards
        ends = (rollout.starts[1:], rollout.truncated)
        advantages = losses.advantages(
            rewards, torch.cat([values, last_values]), *ends, settings.gamma, settings.gae_lambda
        )
        returns = values + advantages
        if settings.normalise_advantages:
            mean, deviation = mean_and_deviation(total(moments(advantages)))
            advantages = (advantages - mean) / (deviation + 1e-8)
        taken = losses.pick(logits.log_softmax(-1), rollout.actions)
        return Batch(rollout, taken, values, returns, advantages), scalars

    def sample_loss(self, batch: Batch, times: Tensor, columns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss of the steps `[times[i], columns[i]]`."""
        settings, ppo, rollout, at = self.settings, self.settings.ppo, batch.rollout, (times, columns)
        observations = _gathered(rollout.observations, times, columns)
        features = self._features(observations)
        log_policy, values = self.policy(features).log_softmax(-1), self.critic(features).squeeze(-1)
        log_ratio = losses.pick(log_policy, rollout.actions[at]) - batch.log_probabilities[at]
        terms = {
            "policy_loss": losses.clipped_policy_loss(log_ratio.exp(), batch.advantages[at], ppo.clip),
            "value_loss": losses.clipped_value_loss(values, batch.values[at], batch.returns[at], ppo.value_clip),
            "entropy": losses.entropy(log_policy),
            "ratio_error": log_ratio.detach().expm1().abs().mean(),
        }
        loss = terms["policy_loss"] + settings.value_weight * terms["value_loss"]
        loss = loss - settings.entropy_weight * terms["entropy"]
        if self._random_kernel is not None:
            with torch.no_grad():
                clean = self._features(observations, clean=True)
            terms["feature_matching_loss"] = functional.mse_loss(features, clean)
            loss = loss + ppo.feature_matching_weight * terms["feature_matching_loss"]
        if curiosity := curiosity_of(self):
            pair = (torch.stack([times, times + 1]), columns)
            both = torch.stack([observations, _gathered(rollout.observations, times + 1, columns)])
            actions, rewards, truncated = (p[at][None] for p in (rollout.actions, rollout.rewards, rollout.truncated))
            transitions = Rollout(both, rollout.starts[pair], actions, rewards, truncated, ())
            _, own_loss, own_terms = curiosity(transitions)
            loss, terms = loss + own_loss, terms | own_terms
        return loss, terms
