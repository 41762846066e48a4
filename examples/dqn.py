"""Double DQN (Mnih et al. 2015; van Hasselt et al. 2016). Train it with `rlaunch up dqn.yaml` in this folder."""

import copy

import torch
from torch import Tensor, nn

from rlaunch.api import AgentSettings, Encoder, OptimizerSettings, ReplayBuffer, Rollout, Spaces, StandaloneAgent, State


class DQN(StandaloneAgent):
    # With an epsilon, `act` gives action values. This one is for evaluation, and training sets its own.
    epsilon = 0.0

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        encoder = Encoder(spaces, settings)
        self.online = nn.Sequential(encoder, nn.Linear(encoder.size, spaces.actions))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return self.online(observations[None])[0], state  # an Encoder takes [time, batch, ...]

    def begin_training(self, optimizer: OptimizerSettings) -> None:
        self.optimizer = torch.optim.Adam(self.online.parameters(), optimizer.learning_rate, fused=True)
        self.replay = ReplayBuffer(self.settings.options["capacity"])
        self.epsilon = 1.0

    def update(self, rollout: Rollout, step: int) -> dict[str, Tensor]:
        options = self.settings.options
        self.replay.add(rollout)
        self.epsilon = max(1 - step / options["exploration_steps"], options["final_epsilon"])
        if len(self.replay) < options["warm_up"]:
            return {}
        for _ in range(options["gradient_steps"]):
            batch = self.replay.sample(options["batch"])
            with torch.no_grad():
                best = self.online(batch.next_observations[None])[0].argmax(1, keepdim=True)
                next_values = self.target(batch.next_observations[None])[0].gather(1, best)[:, 0]
                targets = batch.rewards + self.settings.gamma * ~batch.terminated * next_values
            values = self.online(batch.observations[None])[0].gather(1, batch.actions[:, None])[:, 0]
            loss = nn.functional.mse_loss(values, targets)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        self.target.load_state_dict(self.online.state_dict())
        return {"value_loss": loss, "value": values.mean()}
