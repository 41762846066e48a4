"""For `doctor`: one real step of the profile's agent in its environment."""

from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from rlaunch.algos.algorithms import nearest_parent
from rlaunch.algos.make import check_trainable, make_agent
from rlaunch.config.schema import Profile
from rlaunch.envs.make import make_env, survey
from rlaunch.train.player import Player


def try_step(settings: dict[str, Any]) -> dict[str, Any]:
    profile = msgspec.convert(settings, Profile)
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
    return {"weights": sum(parameter.numel() for parameter in agent.parameters()), "survey": msgspec.to_builtins(found)}
