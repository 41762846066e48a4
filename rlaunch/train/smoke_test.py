"""For `doctor`: one real step of the profile's agent in its environment."""

import msgspec
import torch
from msgspec.structs import replace

from rlaunch.algos.algorithms import nearest_parent
from rlaunch.algos.make import check_trainable, make_agent
from rlaunch.config.schema import Profile
from rlaunch.envs.make import make_env, survey
from rlaunch.train.player import Player


def main(settings: str) -> None:
    profile = msgspec.json.decode(settings, type=Profile)
    env = make_env(profile.training_env, [0])
    agent = make_agent(env.spaces, profile.agent)
    if agent.settings.parent_is_unknown:
        agent.settings = replace(agent.settings, trains_as=nearest_parent(type(agent)))
    check_trainable(agent)
    player = Player(agent, env, seed=0)
    with torch.no_grad():
        player.step(player.choose())
    found = survey(env)
    env.close()
    weights = sum(parameter.numel() for parameter in agent.parameters())
    # `doctor` reads the last two lines, since an environment may print anything before them.
    print(f"\n{msgspec.json.encode(found).decode()}")
    print(f"{profile.agent.name} ({weights:,} weights) took a step in {profile.training_env.id}")
