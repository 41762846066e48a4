"""R2D2 (Kapturowski et al. 2019): recurrent, dueling, double Q-learning on replayed sequences.

A sequence is `burn_in` steps that only warm the stored state up, and then the steps that are learned from.
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos import losses
from rlaunch.algos.agent import Agent, Rollout, State
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.settings import AgentSettings, R2d2Settings
from rlaunch.envs.base import Array, Spaces


def exploration_rates(count: int, settings: R2d2Settings) -> Array:
    """Environment i of N explores with epsilon^(1 + 7 i / (N - 1))."""
    return settings.epsilon ** (1 + settings.epsilon_spread * np.linspace(0, 1, count))


def priorities(errors: Tensor, max_share: float) -> Tensor:
    """`[B]` from TD errors `[T, B]`: a mix of the largest and the mean."""
    sizes = errors.detach().abs()
    return torch.lerp(sizes.mean(0), sizes.amax(0), max_share)


class QNetwork(nn.Module):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self._is_recurrent, head = settings.r2d2.recurrent, settings.r2d2.head
        self.encoder = Encoder(spaces, settings)
        self.memory = Memory(self.encoder.size + spaces.actions + 1, settings.memory)
        self.value, self.advantage = (
            nn.Sequential(orthogonal(nn.Linear(settings.memory, head)), nn.ReLU(), orthogonal(nn.Linear(head, n), 0.1))
            for n in (1, spaces.actions)
        )

    def forward(
        self, observations: Tensor, starts: Tensor, before: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Q `[T, B, actions]` and the last state. `before` holds each step's previous action and reward."""
        starts = starts if self._is_recurrent else torch.ones_like(starts)
        inputs = torch.cat([self.encoder(observations), before * ~starts.unsqueeze(-1)], -1)
        features, hidden, cell = self.memory(inputs, starts, hidden, cell)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True), hidden, cell


class R2D2(Agent):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.epsilon = settings.r2d2.evaluation_epsilon
        self.online = QNetwork(spaces, settings)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def initial_state(self, batch: int) -> State:
        hidden, cell = self.online.memory.initial_state(batch)
        return hidden, cell, hidden.new_zeros(batch, self.spaces.actions + 1)

    def _as_input(self, actions: Tensor, rewards: Tensor) -> Tensor:
        return torch.cat([functional.one_hot(actions, self.spaces.actions), rewards.unsqueeze(-1)], -1)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, cell, before = state
        q, hidden, cell = self.online(observations[None], starts[None], before[None], hidden, cell)
        return q[0], (hidden, cell, before)

    def remember(self, state: State, actions: Array, rewards: Array) -> State:
        return *state[:2], self._as_input(torch.from_numpy(actions), torch.from_numpy(rewards)).to(state[2])

    def after_update(self, updates: int) -> None:
        if updates % self.settings.r2d2.target_every == 0:
            self.target.load_state_dict(self.online.state_dict())

    def q_values(self, network: QNetwork, sequence: Rollout) -> Tensor:
        """For the observations after the burn-in."""
        burn_in, (hidden, cell, first) = self.settings.r2d2.burn_in, sequence.state
        seen_rewards = sequence.rewards if sequence.game_rewards is None else sequence.game_rewards
        before = torch.cat([first[None], self._as_input(sequence.actions, seen_rewards)])
        inputs = (sequence.observations, sequence.starts, before)
        if burn_in:
            with torch.no_grad():
                _, hidden, cell = network(*(part[:burn_in] for part in inputs), hidden, cell)
        return network(*(part[burn_in:] for part in inputs), hidden, cell)[0]

    def td_errors(self, sequence: Rollout, q: Tensor, target_q: Tensor) -> Tensor:
        """h(n-step return on h^-1(Q'(s, argmax Q(s)))) - Q(s_t, a_t), for Q of the steps after the burn-in."""
        settings = self.settings
        steps = slice(settings.r2d2.burn_in, settings.r2d2.burn_in + len(q) - 1)
        values = losses.unscale(losses.pick(target_q, q.argmax(-1)))
        discounts, truncated = settings.gamma * ~sequence.starts[1:][steps], sequence.truncated[steps]
        returns = losses.n_step_returns(sequence.rewards[steps], values, discounts, truncated, settings.r2d2.n_step)
        return (losses.rescale(returns) - losses.pick(q[:-1], sequence.actions[steps])) * ~truncated

    def first_priorities(self, sequence: Rollout) -> Tensor:
        """From the values that were acted on, so that a new sequence costs no forward pass."""
        assert sequence.outputs is not None
        q = sequence.outputs[self.settings.r2d2.burn_in :]
        return priorities(self.td_errors(sequence, q, q), self.settings.r2d2.priority_max_share)

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """Beside the scalars comes `priorities`, one for each sequence."""
        q = self.q_values(self.online, rollout)
        with torch.no_grad():
            target_q = self.q_values(self.target, rollout)
        errors = self.td_errors(rollout, q, target_q)
        each = errors.square().mean(0)
        loss = 0.5 * (each if rollout.weights is None else each * rollout.weights).mean()
        new_priorities = priorities(errors, self.settings.r2d2.priority_max_share)
        return loss, {"value_loss": each.mean(), "best_q": q.amax(-1).mean(), "priorities": new_priorities}
