"""Stable-Baselines3 A2C on Pong: `usual` as its zoo sets it up for Atari, or `small` with rlaunch's convolutions."""

import sys

import ale_py
import gymnasium
import torch
from pong import Reported, SmallPong
from stable_baselines3 import A2C
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn


class SmallEncoder(BaseFeaturesExtractor):
    """A2C has no recurrent policy here, so a dense layer stands for the LSTM."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 128)
        self.layers = nn.Sequential(
            *(nn.Conv2d(2, 16, 4, 4), nn.ELU(), nn.Conv2d(16, 32, 3), nn.ELU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ELU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ELU()),
            *(nn.Flatten(), nn.Linear(128, 128), nn.LayerNorm(128), nn.ELU(), nn.Linear(128, 128), nn.ELU()),
        )

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


gymnasium.register_envs(ale_py)
policy = {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}}
if sys.argv[1] == "usual":
    env = VecFrameStack(DummyVecEnv([lambda: Reported(AtariWrapper(gymnasium.make("PongNoFrameskip-v4")))] * 16), 4)
else:
    env = DummyVecEnv([lambda: Reported(SmallPong())] * 16)
    policy["features_extractor_class"] = SmallEncoder
A2C("CnnPolicy", env, ent_coef=0.01, vf_coef=0.25, policy_kwargs=policy, seed=0).learn(10**9)
