"""PPO (Schulman et al. 2017, arXiv 1707.06347) with no memory, as Procgen's baseline has it.

Statistics of the whole batch go through `total`, which sums a tensor over all workers.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos import losses
from rlaunch.algos.agent import Rollout, State, SynchronousAgent, Total
from rlaunch.algos.curiosity import curiosity_of
from rlaunch.algos.distributions import ActionNoise
from rlaunch.algos.networks import Encoder, orthogonal
from rlaunch.algos.normalisation import DiscountedReturns
from rlaunch.algos.normalisation import moments as feature_moments
from rlaunch.algos.preferences import RandomPreferences
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces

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
    return feature_moments(values.flatten())


def mean_and_deviation(sums: Tensor) -> tuple[float, float]:
    count, total, squares = sums.tolist()
    return total / count, max(squares / count - (total / count) ** 2, 0) ** 0.5


def _standardised(values: Tensor, sample: Tensor, total: Total) -> Tensor:
    mean, deviation = mean_and_deviation(total(moments(sample)))
    return (values - mean) / (deviation + 1e-8)


def _gathered(observations: Tensor, times: Tensor, columns: Tensor) -> Tensor:
    """The same as `observations[times, columns]`, which copies byte by byte and takes ten times as long."""
    rows = times * observations.shape[1] + columns
    return observations.flatten(0, 1).index_select(0, rows.to(observations.device))


class PPO(SynchronousAgent):
    return_moments: Tensor

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.encoder = Encoder(spaces, settings)
        self.policy = orthogonal(nn.Linear(self.encoder.size, spaces.actions), 0.01)
        self.critic = orthogonal(nn.Linear(self.encoder.size, 1), 1 if settings.initial_weights == "glorot" else 0.1)
        self.action_noise = ActionNoise(spaces, settings.initial_std)
        self.critic_encoder = Encoder(spaces, settings) if settings.ppo.separate_critic else None
        self.register_buffer("return_moments", torch.zeros(3, dtype=torch.float64))
        scale_gamma = settings.ppo.scale_gamma
        self._returns = DiscountedReturns(settings.gamma if scale_gamma is None else scale_gamma)
        self._random_kernel: Tensor | None = None
        deviation = settings.ppo.random_preferences
        self.preferences = RandomPreferences(spaces.actions, deviation) if deviation else None

    @property
    def widest_layer(self) -> int:
        return self.encoder.widest

    def before_rollout(self, augmentation: str) -> None:
        if self.preferences:
            self.preferences.begin_rollout()
        if augmentation == "random":
            self.randomise()

    def randomise(self) -> None:
        """The `random` augmentation (Lee et al. 2020): a fresh convolution for the next batch, or at times none."""
        channels = self.spaces.shape[-1]
        kernel = nn.init.xavier_normal_(self.policy.weight.new_empty(channels, channels, 3, 3))
        self._random_kernel = None if torch.rand(()) < CLEAN_SHARE else kernel
        self.traceable = False

    def _features(self, encoder: Encoder, observations: Tensor, clean: bool = False) -> Tensor:
        normalised = encoder.normaliser(observations)
        if self._random_kernel is not None and not clean:
            normalised = functional.conv2d(normalised.permute(0, 3, 1, 2), self._random_kernel, padding=1)
            normalised = normalised.permute(0, 2, 3, 1)
        return encoder.encode(normalised)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For observations `[N, ...]`: the action distribution's parameters, values `[N, 1]`, and the features."""
        features = self._features(self.encoder, observations)
        own = features if self.critic_encoder is None else self._features(self.critic_encoder, observations)
        return self.action_noise(self.policy(features)), self.critic(own), features

    def _preferred(self, parameters: Tensor, games: Tensor | slice) -> Tensor:
        return self.preferences(parameters, games) if self.preferences and self.training else parameters

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """The value is the last column, which saves a second pass over the batch."""
        parameters, values, _ = self(observations)
        return torch.cat([self._preferred(parameters, slice(len(values))), values], -1), state

    def _scaled(self, rollout: Rollout, total: Total) -> Tensor:
        """Rewards over the deviation of all discounted returns so far."""
        if (sums := total(self._returns.moments(rollout))).isfinite().all():
            self.return_moments += sums
        deviation = mean_and_deviation(self.return_moments)[1] if self.return_moments[0] else 1
        return (rollout.rewards / (deviation + 1e-8)).clamp(-MAX_SCALED_REWARD, MAX_SCALED_REWARD)

    @torch.no_grad()
    def prepare(self, rollout: Rollout, total: Total) -> tuple[Batch, dict[str, Tensor]]:
        assert rollout.outputs is not None
        settings, scalars = self.settings, dict[str, Tensor]()
        parameters, values = rollout.outputs[..., : self.action_distribution.size], rollout.outputs[..., -1]
        last_values = self(rollout.observations[-1])[1].T
        if self.preferences:
            self.preferences.observe(rollout, total)
        if curiosity := curiosity_of(self):
            parts = torch.arange(values.shape[1], device=values.device).split(CURIOSITY_COLUMNS)
            errors = torch.cat([curiosity(rollout.columns(part))[0] for part in parts], 1)
            rollout, scalars = curiosity.reward(rollout, errors)
        rewarded = rollout
        if settings.ppo.scale_rewards and not settings.normalise_rewards:
            rewarded = rollout.with_rewards(self._scaled(rollout, total))
        if rollout.final_observations is not None:
            gamma = settings.gamma if settings.ppo.bootstrap_time_limits else 0
            final_values = self(rollout.final_observations)[1].squeeze(-1)
            rewarded = rewarded.bootstrapped(final_values, gamma)
        steps = (rewarded.rewards, torch.cat([values, last_values]), rewarded.starts[1:], rewarded.truncated)
        advantages, own = losses.advantages(*steps, settings.gamma, settings.gae_lambda), settings.ppo.critic_lambda
        returns = values + (advantages if own is None else losses.advantages(*steps, settings.gamma, own))
        if settings.normalise_advantages and settings.ppo.normalise_over == "batch":
            advantages = _standardised(advantages, advantages, total)
        taken = self.action_distribution.log_probability(parameters, rollout.actions)
        return Batch(rollout, taken, values, returns, advantages), scalars

    def before_minibatch(self, batch: Batch, times: Tensor, columns: Tensor, total: Total) -> Batch:
        if not self.settings.normalise_advantages or self.settings.ppo.normalise_over == "batch":
            return batch
        return batch._replace(advantages=_standardised(batch.advantages, batch.advantages[times, columns], total))

    def sample_loss(self, batch: Batch, times: Tensor, columns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss of the steps `[times[i], columns[i]]`."""
        settings, ppo, rollout, at = self.settings, self.settings.ppo, batch.rollout, (times, columns)
        observations = _gathered(rollout.observations, times, columns)
        parameters, values, features = self(observations)
        parameters = self._preferred(parameters, columns)
        taken, entropies = self.action_distribution.log_probability_and_entropy(parameters, rollout.actions[at])
        values, log_ratio = values.squeeze(-1), taken - batch.log_probabilities[at]
        terms = {
            "policy_loss": losses.clipped_policy_loss(log_ratio.exp(), batch.advantages[at], ppo.clip),
            "value_loss": losses.clipped_value_loss(values, batch.values[at], batch.returns[at], ppo.value_clip),
            "entropy": entropies.mean(),
            "ratio_error": log_ratio.detach().expm1().abs().mean(),
        }
        loss = terms["policy_loss"] + settings.value_weight * terms["value_loss"]
        loss = loss - settings.entropy_weight * terms["entropy"]
        if self._random_kernel is not None:
            with torch.no_grad():
                clean = self._features(self.encoder, observations, clean=True)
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
