"""For `doctor`: one real step of the profile's agent in its environment."""

import msgspec
import torch

from rlaunch.algos.make import make_agent
from rlaunch.config.schema import Profile
from rlaunch.envs.make import make_env
from rlaunch.train.rollout.player import Player


def main(settings: str) -> None:
    profile = msgspec.json.decode(settings, type=Profile)
    env = make_env(profile.training_env, [0])
    agent = make_agent(env.spaces, profile.agent)
    player = Player(agent, env, seed=0)
    with torch.no_grad():
        player.step(player.choose())
    env.close()
    weights = sum(parameter.numel() for parameter in agent.parameters())
    print(
        f"\n{profile.agent.name} ({weights:,} weights) took a step in {profile.training_env.id}: "
        f"observations {env.spaces.shape}, {env.spaces.actions} actions"
    )
