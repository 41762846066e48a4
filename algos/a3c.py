"""A3C with an LSTM (Mnih et al. 2016, arXiv 1602.01783)."""

from torch import Tensor, nn

from rlaunch.algos import losses
from rlaunch.algos.agent import Agent, errors_and_advantages, importance, with_ratios
from rlaunch.algos.distributions import ActionNoise
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces


class A3C(Agent):
    traceable = replayable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.encoder = Encoder(spaces, settings)
        self.memory = Memory(self.encoder.size, settings.memory_size)
        self.policy = orthogonal(nn.Linear(settings.memory_size, spaces.actions), 0.01)
        self.critic = orthogonal(nn.Linear(settings.memory_size, 1), 1.0)
        self.action_noise = ActionNoise(spaces, settings.initial_std)

    def initial_state(self, batch: int) -> State:
        return self.memory.initial_state(batch)

    def forward(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """The action distribution's parameters `[T, B, ...]`, the critic's input, and the state after the last step."""
        features, hidden, cell = self.memory(self.encoder(observations), starts, *state)
        return self.action_noise(self.legal(self.policy(features), observations)), features, (hidden, cell)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        logits, _, state = self(observations[None], starts[None], state)
        return logits[0], state

    def _bootstrapped(self, rollout: Rollout) -> Rollout:
        if (spliced := rollout.spliced()) is None:
            return rollout
        _, features, _ = self(spliced.observations, spliced.starts, rollout.state)
        final_values = self.critic(features[spliced.finals]).squeeze(-1)
        return rollout.bootstrapped(final_values, self.settings.gamma, detach=False)

    @property
    def _is_off_policy(self) -> bool:
        return self.settings.replays > 0

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        settings, distribution = self.settings, self.action_distribution
        decay = settings.gamma * settings.gae_lambda
        logits, features, _ = self(rollout.observations, rollout.starts, rollout.state)
        values = self.critic(features).squeeze(-1)
        rollout = self._bootstrapped(rollout)
        rollout = with_ratios(self, rollout, logits[:-1]) if self._is_off_policy else rollout
        errors, advantages = errors_and_advantages(self, rollout, values, settings.gamma, settings.gae_lambda)
        advantages = losses.standardised(advantages) if settings.normalise_advantages else advantages
        credit = advantages * importance(self, rollout)
        policy_loss, entropy = losses.policy_loss_and_entropy(logits[:-1], rollout.actions, credit, distribution)
        through_finals = losses.bootstrap_loss(rollout.rewards, errors, rollout.starts, decay)
        value_loss = losses.critic_loss(values, errors) + through_finals
        total = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
