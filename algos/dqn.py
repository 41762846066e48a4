"""DQN (Mnih et al. 2015) with double Q-learning, dueling heads, returns of several steps, and Ape-X's exploration.

A replayed sequence has `agent.rollout` steps, and each step's target sums the rewards up to the sequence's end.
"""

import copy

import torch
from torch import Tensor, nn

from rlaunch.algos import losses
from rlaunch.algos.agent import ValueAgent
from rlaunch.algos.networks import Encoder, move_towards, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces


class DuelingNetwork(nn.Module):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.encoder = Encoder(spaces, settings)
        self.heads = orthogonal(nn.Linear(self.encoder.size, 1 + spaces.actions), 0.1)

    def forward(self, observations: Tensor) -> Tensor:
        """Q `[T, B, actions]`."""
        value, advantage = self.heads(self.encoder(observations)).tensor_split([1], -1)
        return value + advantage - advantage.mean(-1, keepdim=True)


class DQN(ValueAgent):
    traceable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings, settings.dqn)
        self.online = DuelingNetwork(spaces, settings)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return self.legal(self.online(observations[None])[0], observations), state

    @torch.no_grad()
    def _values(self, observations: Tensor, q: Tensor) -> Tensor:
        """The target network's value of the action that the online one prefers."""
        return losses.pick(self.target(observations), self.legal(q, observations).argmax(-1))

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        gamma, q = self.settings.gamma, self.online(rollout.observations)
        if (finals := rollout.final_observations) is not None:
            rollout = rollout.bootstrapped(self._values(finals[None], self.online(finals[None]))[0], gamma)
        values, discounts = self._values(rollout.observations, q), gamma * ~rollout.starts[1:]
        returns = losses.n_step_returns(rollout.rewards, values, discounts, rollout.truncated, len(rollout.rewards))
        each = (returns - losses.pick(q[:-1], rollout.actions)).square().mean(0)
        loss = (each if rollout.weights is None else each * rollout.weights).mean()
        return loss, {"value_loss": each.mean(), "best_q": values.mean(), "priorities": each.detach().sqrt()}

    def after_update(self, updates: int) -> None:
        move_towards(self.target, self.online, self.settings.dqn.target_rate)
