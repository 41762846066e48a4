"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905). Train it with `rlaunch up sac.yaml` in this folder."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlaunch.api import (
    AgentSettings,
    OptimizerSettings,
    ReplayBuffer,
    Rollout,
    Spaces,
    SquashedGaussian,
    StandaloneAgent,
    State,
)


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def q_values(critics: nn.ModuleList, observations: Tensor, actions: Tensor) -> Tensor:
    """`[N, 2]`, one column for each critic."""
    inputs = torch.cat([observations, actions], -1)
    return torch.cat([critic(inputs) for critic in critics], -1)


def minimise(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class SAC(StandaloneAgent):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        # Actions lie between -1 and 1, and rlaunch scales them to the environment's bounds.
        self.action_distribution = self.gaussian = SquashedGaussian(spaces)
        features, actions = spaces.shape[0], spaces.actions
        self.actor = mlp(features, *settings.dense, 2 * actions)
        self.critics = nn.ModuleList(mlp(features + actions, *settings.dense, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(settings.options["first_temperature"]).log())

    def policy(self, observations: Tensor) -> Tensor:
        means, log_stds = self.actor(observations).chunk(2, -1)
        return torch.cat([means, log_stds.clamp(-5, 2)], -1)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return self.policy(observations), state

    def begin_training(self, optimizer: OptimizerSettings) -> None:
        rate = optimizer.learning_rate
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), rate, fused=True)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_temperature], rate, fused=True)
        self.replay = ReplayBuffer(self.settings.options["capacity"])

    def update(self, rollout: Rollout, step: int) -> dict[str, Tensor]:
        options = self.settings.options
        self.replay.add(rollout)
        if len(self.replay) < options["warm_up"]:
            return {}
        for _ in range(options["gradient_steps"]):
            batch, temperature = self.replay.sample(options["batch"]), self.log_temperature.detach().exp()
            with torch.no_grad():
                actions, log_probabilities = self.gaussian.rsample(self.policy(batch.next_observations))
                next_q = q_values(self.targets, batch.next_observations, actions).amin(-1)
                next_values = ~batch.terminated * (next_q - temperature * log_probabilities)
                targets = batch.rewards + self.settings.gamma * next_values
            value_loss = (q_values(self.critics, batch.observations, batch.actions) - targets[:, None]).square().mean()
            minimise(value_loss, self.critic_optimizer)

            actions, log_probabilities = self.gaussian.rsample(self.policy(batch.observations))
            entropy = -log_probabilities.mean()
            policy_loss = -q_values(self.critics, batch.observations, actions).amin(-1).mean() - temperature * entropy
            # The temperature moves the entropy towards -1 for each dimension of the action.
            temperature_loss = self.log_temperature * (entropy.detach() + self.spaces.actions)
            minimise(policy_loss + temperature_loss, self.actor_optimizer)

            for target, critic in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                target.lerp_(critic.detach(), options["target_rate"])
        return {"value_loss": value_loss, "policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}
