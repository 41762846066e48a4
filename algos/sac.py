"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905), with the layer norm and entropy target of SimBa.

The critics, the actor and the temperature have one loss, in which each part reaches only its own weights. So one
optimizer and one backward pass serve all three. Only the critics train the encoder, as in DrQ.

A replayed sequence has `agent.rollout` steps, and each step's target sums the rewards up to the sequence's end.
"""

import copy
import math

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.func import functional_call

from rlaunch.algos import losses
from rlaunch.algos.agent import ReplayAgent
from rlaunch.algos.distributions import SquashedGaussian
from rlaunch.algos.networks import Encoder, dense_layers, move_towards, orthogonal
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Spaces

LOG_STD_RANGE = (-5, 1)
ACTOR_RATE = 0.25


def _network(inputs: int, outputs: int, settings: AgentSettings) -> nn.Sequential:
    last = nn.Linear((inputs, *settings.dense)[-1], outputs)
    return dense_layers(inputs, settings).append(orthogonal(last, 0.1))


class Critics(nn.ModuleList):
    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """`[..., 2]`, one value from each."""
        inputs = torch.cat([features, actions], -1)
        return torch.cat([critic(inputs) for critic in self], -1)


class SAC(ReplayAgent):
    traceable = True

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        if spaces.action_kind != "box":
            raise UserError("SAC needs continuous (Box) actions, and this environment has none. Choose dqn or ppo.")
        self.action_distribution = self.gaussian = SquashedGaussian(spaces)
        self.encoder = Encoder(spaces, replace(settings, dense=()))
        self.actor = _network(self.encoder.size, 2 * spaces.actions, settings)
        self.critics = Critics(_network(self.encoder.size + spaces.actions, 1, settings) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.sac.temperature)))

    def relative_rate(self, parameter: str) -> float:
        """A quick actor exploits the critics' errors before they are corrected."""
        return ACTOR_RATE if parameter.startswith("actor.") else 1.0

    def policy(self, features: Tensor) -> Tensor:
        means, log_stds = self.actor(features).chunk(2, -1)
        return torch.cat([means, log_stds.clamp(*LOG_STD_RANGE)], -1)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return self.policy(self.encoder(observations[None])[0]), state

    @torch.no_grad()
    def _soft_values(self, observations: Tensor) -> Tensor:
        """`[N]`, by the target critics: the paper's equation 3."""
        features = self.encoder(observations[None])[0]
        actions, log_probabilities = self.gaussian.rsample(self.policy(features))
        return self.targets(features, actions).amin(-1) - self.log_temperature.exp() * log_probabilities

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        settings, temperature = self.settings, self.log_temperature.detach().exp()
        if (finals := rollout.final_observations) is not None:
            rollout = rollout.bootstrapped(self._soft_values(finals), settings.gamma)
        values = self._soft_values(rollout.observations[-1]).expand(rollout.starts.shape)
        discounts = settings.gamma * ~rollout.starts[1:]
        targets = losses.n_step_returns(rollout.rewards, values, discounts, rollout.truncated, len(discounts))
        features = self.encoder(rollout.observations[:-1])
        errors = self.critics(features, rollout.actions) - targets.unsqueeze(-1)
        each = errors.square().mean((0, 2))
        value_loss = (each if rollout.weights is None else each * rollout.weights).mean()

        firsts = features[0].detach()  # the later states of a sequence would tell the actor little more
        actions, log_probabilities = self.gaussian.rsample(self.policy(firsts))
        fixed = {name: weight.detach() for name, weight in self.critics.named_parameters()}
        q, entropy = functional_call(self.critics, fixed, (firsts, actions)), -log_probabilities.mean()
        policy_loss = -q.amin(-1).mean() - temperature * entropy  # equation 9
        wanted = settings.sac.target_entropy * self.spaces.actions
        temperature_loss = temperature * self.log_temperature * (entropy.detach() - wanted)  # equation 18

        scalars = {"value_loss": value_loss, "policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}
        return value_loss + policy_loss + temperature_loss, scalars | {"priorities": each.detach().sqrt()}

    def after_update(self, updates: int) -> None:
        move_towards(self.targets, self.critics, self.settings.sac.target_rate)
