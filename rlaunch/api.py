"""The Python API for users' own agents. docs/extending.md describes it; these names are stable."""

from rlaunch.algos.a3c import A3C
from rlaunch.algos.agent import Agent, Rollout, State
from rlaunch.algos.losses import advantages, critic_loss, policy_loss_and_entropy
from rlaunch.algos.networks import Encoder, Memory
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces

__all__ = [
    "A3C",
    "Agent",
    "AgentSettings",
    "Encoder",
    "Memory",
    "Rollout",
    "Spaces",
    "State",
    "advantages",
    "critic_loss",
    "policy_loss_and_entropy",
]
