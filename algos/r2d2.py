"""R2D2 (Kapturowski et al. 2019): recurrent, dueling, double Q-learning on replayed sequences.

A sequence is `burn_in` steps that only warm the stored state up, and then the steps that are learned from.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos import losses
from rlaunch.algos.agent import ValueAgent
from rlaunch.algos.networks import Encoder, Memory, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Array, Spaces


def priorities(errors: Tensor, max_share: float) -> Tensor:
    """`[B]` from TD errors `[T, B]`: a mix of the largest and the mean."""
    sizes = errors.detach().abs()
    return torch.lerp(sizes.mean(0), sizes.amax(0), max_share)


class QNetwork(nn.Module):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self._is_recurrent, head = settings.r2d2.recurrent, settings.r2d2.head
        self.encoder = Encoder(spaces, settings)
        self.memory = Memory(self.encoder.size + spaces.actions + 1, settings.memory_size)
        self.value, self.advantage = (
            nn.Sequential(
                orthogonal(nn.Linear(settings.memory_size, head)), nn.ReLU(), orthogonal(nn.Linear(head, n), 0.1)
            )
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


class R2D2(ValueAgent):
    traceable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings, settings.r2d2)
        self.online = QNetwork(spaces, settings)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    @property
    def burn_in(self) -> int:
        return self.settings.r2d2.burn_in

    def initial_state(self, batch: int) -> State:
        hidden, cell = self.online.memory.initial_state(batch)
        return hidden, cell, hidden.new_zeros(batch, self.spaces.actions + 1)

    def _as_input(self, actions: Tensor, rewards: Tensor) -> Tensor:
        if self.settings.curiosity.count_weight:  # training's rewards then hold a bonus, which evaluation's lack
            rewards = torch.zeros_like(rewards)
        return torch.cat([functional.one_hot(actions, self.spaces.actions), rewards.unsqueeze(-1)], -1)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, cell, before = state
        q, hidden, cell = self.online(observations[None], starts[None], before[None], hidden, cell)
        return self.legal(q[0], observations), (hidden, cell, before)

    def remember(self, state: State, actions: Array, rewards: Array) -> State:
        return *state[:2], self._as_input(torch.as_tensor(actions), torch.as_tensor(rewards)).to(state[2])

    def after_update(self, updates: int) -> None:
        if updates % self.settings.r2d2.target_every == 0:
            self.target.load_state_dict(self.online.state_dict())

    def _before(self, sequence: Rollout) -> Tensor:
        """The action and the reward that came before each observation, as `[T+1, B, actions + 1]`."""
        seen_rewards = sequence.rewards if sequence.game_rewards is None else sequence.game_rewards
        return torch.cat([sequence.state[2][None], self._as_input(sequence.actions, seen_rewards)])

    @torch.no_grad()
    def _bootstrapped(self, sequence: Rollout) -> Rollout:
        if (spliced := sequence.spliced()) is None:
            return sequence
        inputs = (spliced.observations, spliced.starts, self._before(sequence)[spliced.sources], *sequence.state[:2])
        q, target_q = (network(*inputs)[0][spliced.finals] for network in (self.online, self.target))
        best = self.legal(q, spliced.observations[spliced.finals]).argmax(-1)
        return sequence.bootstrapped(losses.unscale(losses.pick(target_q, best)), self.settings.gamma)

    def q_values(self, network: QNetwork, sequence: Rollout) -> Tensor:
        """For the observations after the burn-in."""
        burn_in, (hidden, cell, _) = self.burn_in, sequence.state
        inputs = (sequence.observations, sequence.starts, self._before(sequence))
        if burn_in:
            with torch.no_grad():
                _, hidden, cell = network(*(part[:burn_in] for part in inputs), hidden, cell)
        return network(*(part[burn_in:] for part in inputs), hidden, cell)[0]

    def td_errors(self, sequence: Rollout, q: Tensor, target_q: Tensor) -> Tensor:
        """h(n-step return on h^-1(Q'(s, argmax Q(s)))) - Q(s_t, a_t), for Q of the steps after the burn-in."""
        settings = self.settings
        steps = slice(self.burn_in, self.burn_in + len(q) - 1)
        values = losses.unscale(losses.pick(target_q, q.argmax(-1)))
        discounts, truncated = settings.gamma * ~sequence.starts[1:][steps], sequence.truncated[steps]
        returns = losses.n_step_returns(sequence.rewards[steps], values, discounts, truncated, settings.r2d2.n_step)
        return (losses.rescale(returns) - losses.pick(q[:-1], sequence.actions[steps])) * ~truncated

    def first_priorities(self, sequence: Rollout) -> Tensor:
        """From the values that were acted on, so that a new sequence costs no forward pass.

        Nothing acted on a final observation, so the value of the observation before it stands in.
        """
        assert sequence.outputs is not None
        q, best = sequence.outputs[self.burn_in :], sequence.outputs[sequence.truncated].amax(-1)
        sequence = sequence.bootstrapped(losses.unscale(best), self.settings.gamma)
        return priorities(self.td_errors(sequence, q, q), self.settings.r2d2.priority_max_share)

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """Beside the scalars comes `priorities`, one for each sequence."""
        q = self.legal(self.q_values(self.online, rollout), rollout.observations[self.burn_in :])
        with torch.no_grad():
            target_q = self.q_values(self.target, rollout)
        errors = self.td_errors(self._bootstrapped(rollout), q, target_q)
        each = errors.square().mean(0)
        loss = 0.5 * (each if rollout.weights is None else each * rollout.weights).mean()
        new_priorities = priorities(errors, self.settings.r2d2.priority_max_share)
        return loss, {"value_loss": each.mean(), "best_q": q.amax(-1).mean(), "priorities": new_priorities}
