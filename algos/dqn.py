"""DQN (Mnih et al. 2015) with double Q-learning, dueling heads, returns of several steps, and Ape-X's exploration.

A replayed sequence has `agent.rollout` steps, and each step's target is its lambda-return up to the sequence's end
(Peng and Williams 1996). The gaps between actions can be widened as in advantage learning (Bellemare et al. 2016).
"""

import copy
import math

import torch
from torch import Tensor, nn

from rlaunch.algos import losses
from rlaunch.algos.agent import ValueAgent
from rlaunch.algos.networks import Encoder, move_towards, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces

VALUE_LIMIT = 10.0  # in normalised rewards
SPREAD = 0.75  # of a target's Gaussian, in bins


class Histogram(nn.Module):
    """A value as a distribution over bins, which is learned by classification (HL-Gauss, Farebrother et al. 2024)."""

    edges: Tensor
    centres: Tensor

    def __init__(self, bins: int) -> None:
        super().__init__()
        edges = torch.linspace(-VALUE_LIMIT, VALUE_LIMIT, bins + 1)
        self._scale = 2**0.5 * SPREAD * 2 * VALUE_LIMIT / bins
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("centres", (edges[1:] + edges[:-1]) / 2, persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.centres

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy with each bin's share of a narrow Gaussian around the target."""
        below = torch.erf((self.edges - targets.clamp(-VALUE_LIMIT, VALUE_LIMIT).unsqueeze(-1)) / self._scale)
        shares = (below[..., 1:] - below[..., :-1]) / (below[..., -1:] - below[..., :1])
        return -(shares * logits.log_softmax(-1)).sum(-1)


class Number(nn.Module):
    """A value as one number, which is learned by least squares."""

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.squeeze(-1) - targets).square()


class DuelingNetwork(nn.Module):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.encoder, self._bins = Encoder(spaces, settings), settings.dqn.bins
        self.heads = orthogonal(nn.Linear(self.encoder.size, (1 + spaces.actions) * self._bins), 0.1)

    def forward(self, observations: Tensor) -> Tensor:
        """`[T, B, actions, bins]`."""
        value, advantage = self.heads(self.encoder(observations)).unflatten(-1, (-1, self._bins)).tensor_split([1], -2)
        return advantage + (value - advantage.mean(-2, keepdim=True))


class DQN(ValueAgent):
    traceable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings, settings.dqn)
        self.online = DuelingNetwork(spaces, settings)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.value = Histogram(settings.dqn.bins) if settings.dqn.bins > 1 else Number()

    def exploration_share(self, step: int) -> float:
        return 1 / (1 + step / (self.settings.dqn.half_epsilon_step or math.inf))

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """By the target network, as in BBF: an average of recent weights has less of each update's noise."""
        return self.legal(self.value.mean(self.target(observations[None])[0]), observations), state

    @torch.no_grad()
    def _judged(self, observations: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The target network's Q, and its value of the action that the online network's `outputs` prefer."""
        q = self.value.mean(self.target(observations))
        return q, losses.pick(q, self.legal(self.value.mean(outputs), observations).argmax(-1))

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        gamma, own, outputs = self.settings.gamma, self.settings.dqn, self.online(rollout.observations)
        if (finals := rollout.final_observations) is not None:
            rollout = rollout.bootstrapped(self._judged(finals[None], self.online(finals[None]))[1][0], gamma)
        q, values = self._judged(rollout.observations, outputs)
        ends = (rollout.starts[1:], rollout.truncated)
        returns = values[:-1] + losses.advantages(rollout.rewards, values, *ends, gamma, own.trace_lambda)
        targets = returns - own.gap_weight * (values[:-1] - losses.pick(q[:-1], rollout.actions))
        taken = outputs[:-1].take_along_dim(rollout.actions[..., None, None], -2).squeeze(-2)
        each = self.value.loss(taken, targets).mean(0)
        loss = (each if rollout.weights is None else each * rollout.weights).mean()
        squares = (self.value.mean(taken.detach()) - targets).square().mean(0)
        return loss, {"value_loss": squares.mean(), "best_q": values.mean(), "priorities": squares.sqrt()}

    def after_update(self, updates: int) -> None:
        move_towards(self.target, self.online, self.settings.dqn.target_rate)
