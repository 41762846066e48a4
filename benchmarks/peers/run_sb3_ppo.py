"""Stable-Baselines3 PPO with an rlaunch profile's network, settings and environment. Prints steps per CPU-second."""

import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from rlaunch.config import load
from rlaunch.envs.make import make_env
from rlaunch.launch.chosen import with_choices

profile = load.load_profile(
    load.locate(sys.argv[1]), list(map(load.parse_assignment, sys.argv[3:])), choose=with_choices
)
agent, env_count = profile.agent, profile.training_env.batch * profile.workers


class Games(VecEnv):
    def __init__(self) -> None:
        self._env = make_env(profile.training_env, range(env_count))
        space = gymnasium.spaces.Box(0, 255, self._env.spaces.shape, np.uint8)
        super().__init__(env_count, space, gymnasium.spaces.Discrete(self._env.spaces.actions))

    def reset(self) -> np.ndarray:
        return self._env.observations.copy()

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions.tolist()

    def step_wait(self) -> tuple:
        step = self._env.step(self._actions)
        return step.observations.copy(), step.rewards, step.terminated | step.truncated, [{} for _ in self._actions]

    def get_attr(self, *_: Any, **__: Any) -> list[None]:
        return [None] * env_count

    close = set_attr = env_method = env_is_wrapped = get_attr


class Residual(nn.Sequential):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images + super().forward(images)


class Network(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, agent.dense[0])
        layers, channels = [], space.shape[0]
        for layer in agent.convolutions:
            layers += [nn.Conv2d(channels, layer.channels, layer.kernel, layer.stride, layer.padding)]
            layers += [*[nn.MaxPool2d(layer.pool)] * (layer.pool > 1), nn.ReLU()]
            channels = layer.channels
        for width in agent.impala:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            for _ in range(2):
                layers.append(Residual(*(m for _ in range(2) for m in (nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1)))))
            channels = width
        layers += [nn.ReLU()] * bool(agent.impala) + [nn.AdaptiveMaxPool2d(1)] * agent.global_pool
        self.layers = nn.Sequential(*layers, nn.Flatten())
        self.layers.append(nn.Linear(self.layers(torch.zeros(1, *space.shape)).numel(), agent.dense[0]))
        self.layers.extend([*[nn.LayerNorm(agent.dense[0])] * agent.layer_norm, nn.ReLU()])

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


torch.set_num_threads(1)  # its best for each CPU-second
batch = env_count * agent.rollout
model = PPO(
    "CnnPolicy", VecNormalize(Games(), norm_obs=False, gamma=agent.gamma), profile.optimizer.learning_rate,
    n_steps=agent.rollout, batch_size=batch // agent.ppo.minibatches, n_epochs=agent.ppo.epochs, gamma=agent.gamma,
    clip_range_vf=agent.ppo.value_clip, policy_kwargs={"features_extractor_class": Network, "net_arch": []},
)  # fmt: skip
began = time.process_time()
model.learn(int(sys.argv[2]) * batch)
print(model.num_timesteps / (time.process_time() - began))
