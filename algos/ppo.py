"""PPO (Schulman et al. 2017, arXiv 1707.06347) as Procgen's baseline has it.

Statistics of the whole batch go through `total`, which sums a tensor over all workers. The loop scales the rewards and
adds any curiosity, and `ppo_additions` has the parts that a profile can put in.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlaunch.algos import losses
from rlaunch.algos.agent import SynchronousAgent, Total
from rlaunch.algos.distributions import ActionNoise
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.normalisation import mean_and_deviation, moments
from rlaunch.algos.ppo_additions import RandomConvolution, RandomPreferences, Recurrence, feature_matching_loss
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces


class Batch(NamedTuple):
    """A rollout and, as `[T, B]`, what every epoch needs of the policy that played it."""

    rollout: Rollout
    log_probabilities: Tensor
    values: Tensor
    returns: Tensor
    advantages: Tensor

    def at(self, times: Tensor, columns: Tensor) -> list[Tensor]:
        """The actions of these steps, and then the four fields above. This is quicker than indexing each."""
        rows = (times * self.values.shape[1] + columns).to(self.values.device)
        return [part.flatten(0, 1).index_select(0, rows) for part in (self.rollout.actions, *self[1:])]


def _standardised(values: Tensor, sample: Tensor, total: Total) -> Tensor:
    mean, deviation = map(float, mean_and_deviation(total(moments(sample.flatten()))))
    return (values - mean) / (deviation + 1e-8)


class PPO(SynchronousAgent):
    traceable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.encoder = Encoder(spaces, settings)
        size = self.encoder.size + (settings.memory or 0)
        self.policy = orthogonal(nn.Linear(size, spaces.actions), 0.01)
        self.critic = orthogonal(nn.Linear(size, 1), 1 if settings.initial_weights == "glorot" else 0.1)
        self.action_noise = ActionNoise(spaces, settings.initial_std)
        self.critic_encoder = Encoder(spaces, settings) if settings.ppo.separate_critic else None
        self.memory = Memory(self.encoder.size, settings.memory) if settings.memory else None
        deviation = settings.ppo.random_preferences
        self.preferences = RandomPreferences(spaces.actions, deviation) if deviation else None
        self.convolution: RandomConvolution | None = None

    @property
    def widest_layer(self) -> int:
        return self.encoder.widest

    def forward(self, observations: Tensor, recurrence: Recurrence | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For observations `[N, ...]`: the action distribution's parameters, values `[N, 1]`, and the features."""
        seen = features = self._features(self.encoder, observations)
        own = features if self.critic_encoder is None else self._features(self.critic_encoder, observations)
        if recurrence:
            recalled = recurrence(features)
            seen, own = torch.cat([features, recalled], -1), torch.cat([own, recalled], -1)
        return self.action_noise(self.legal(self.policy(seen), observations)), self.critic(own), features

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """The value is the last column, which saves a second pass over the batch. Any new state comes before it."""
        recurrence = Recurrence(self.memory, starts[None], state) if self.memory else None
        parameters, values, _ = self._outputs(observations, recurrence)
        state = recurrence.state if recurrence else state
        return torch.cat([self._preferred(parameters, slice(len(values))), *state, values], -1), state

    @torch.no_grad()
    def prepare(self, rollout: Rollout, total: Total) -> tuple[Batch, dict[str, Tensor]]:
        """Generalised advantages, and the critic's targets."""
        assert rollout.outputs is not None
        settings, ppo, rewarded = self.settings, self.settings.ppo, rollout
        parameters, values = rollout.outputs[..., : self.action_distribution.size], rollout.outputs[..., -1]
        last_values = self._next_values(rollout, rollout.observations[-1], -1, rollout.starts[-1])[None]
        if rollout.final_observations is not None:
            final_values = self._next_values(rollout, rollout.final_observations, rollout.truncated)
            rewarded = rollout.bootstrapped(final_values, settings.gamma if ppo.bootstrap_time_limits else 0)
        steps = (rewarded.rewards, torch.cat([values, last_values]), rewarded.starts[1:], rewarded.truncated)
        advantages, own = losses.advantages(*steps, settings.gamma, settings.gae_lambda), ppo.critic_lambda
        returns = values + (advantages if own is None else losses.advantages(*steps, settings.gamma, own))
        if settings.normalise_advantages and ppo.normalise_over == "batch":
            advantages = _standardised(advantages, advantages, total)
        taken = self.action_distribution.log_probability(parameters, rollout.actions)
        return Batch(rollout._replace(final_observations=None), taken, values, returns, advantages), {}

    def before_minibatch(self, batch: Batch, times: Tensor, columns: Tensor, total: Total) -> Batch:
        if not self.settings.normalise_advantages or self.settings.ppo.normalise_over == "batch":
            return batch
        return batch._replace(advantages=_standardised(batch.advantages, batch.advantages[times, columns], total))

    def objective(
        self, parameters: Tensor, values: Tensor, batch: Batch, at: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The paper's equation 9 as a loss, for the network's present outputs at the steps `at` of the batch."""
        settings, ppo = self.settings, self.settings.ppo
        actions, old_log_probabilities, old_values, returns, advantages = batch.at(*at)
        taken, entropies = self.action_distribution.log_probability_and_entropy(parameters, actions)
        log_ratio = taken - old_log_probabilities
        policy_loss = losses.clipped_policy_loss(log_ratio.exp(), advantages, ppo.clip)
        value_loss = losses.clipped_value_loss(values, old_values, returns, ppo.value_clip)
        entropy, ratio_error = entropies.mean(), log_ratio.detach().expm1().abs().mean()
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "ratio_error": ratio_error,
        }

    # The rest joins the additions to the above.

    def sample_loss(self, batch: Batch, times: Tensor, columns: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        observations = batch.rollout.observations_at(times, columns)
        steps = (batch.rollout, times, columns, self.sequence_length)
        recurrence = Recurrence.over(self.memory, *steps) if self.memory else None
        parameters, values, features = self._outputs(observations, recurrence)
        loss, terms = self.objective(self._preferred(parameters, columns), values.squeeze(-1), batch, (times, columns))
        if self.convolution is None:
            return loss, terms
        matching = feature_matching_loss(self.encoder, observations, features)
        return loss + self.settings.ppo.feature_matching_weight * matching, terms | {"feature_matching_loss": matching}

    def initial_state(self, batch: int) -> State:
        return self.memory.initial_state(batch) if self.memory else ()

    @property
    def sequence_length(self) -> int:
        """As long as still gives each minibatch a sequence of every environment."""
        rollout = self.settings.rollout
        return max(n for n in range(1, rollout // self.minibatches + 1) if rollout % n == 0) if self.memory else 1

    def _outputs(self, observations: Tensor, recurrence: Recurrence | None) -> tuple[Tensor, Tensor, Tensor]:
        return self(observations, recurrence) if recurrence else self(observations)  # a subclass's may take only one

    def _next_values(
        self, rollout: Rollout, observations: Tensor, after: Tensor | int, starts: Tensor | None = None
    ) -> Tensor:
        """Of observations that the steps `after` led to."""
        recurrence = Recurrence.after(self.memory, rollout, after, starts) if self.memory else None
        return self._outputs(observations, recurrence)[1].squeeze(-1)

    def before_rollout(self, augmentation: str) -> None:
        if self.preferences:
            self.preferences.begin_rollout()
        if augmentation == "random":
            self.convolution = RandomConvolution.draw(self.spaces.shape[-1], self.policy.weight)
            self.traceable = False

    def after_rollout(self, rollout: Rollout, total: Total) -> None:
        if self.preferences:
            self.preferences.observe(rollout, total)

    def _features(self, encoder: Encoder, observations: Tensor) -> Tensor:
        normalised = encoder.normaliser(observations)
        return encoder.encode(self.convolution(normalised) if self.convolution else normalised)

    def _preferred(self, parameters: Tensor, envs: Tensor | slice) -> Tensor:
        return self.preferences(parameters, envs) if self.preferences else parameters
