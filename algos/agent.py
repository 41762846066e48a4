"""What a training loop asks of an agent."""

from typing import NamedTuple

from torch import Tensor, nn

from rlaunch.algos.settings import BUILT_IN_AGENTS, AgentSettings
from rlaunch.basics import UserError, import_object
from rlaunch.envs.base import Spaces

State = tuple[Tensor, ...]


class Rollout(NamedTuple):
    """T steps of B environments, time first."""

    observations: Tensor  # [T+1, B, ...]
    starts: Tensor  # [T+1, B], true at an episode's first observation
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B], clipped and scaled as the profile says
    truncated: Tensor  # [T, B], true where a time limit ended the episode
    state: State  # before the first observation


class Agent(nn.Module):
    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.spaces, self.settings = spaces, settings

    def initial_state(self, batch: int) -> State:
        """The recurrent state before any observation."""
        return ()

    def relative_rate(self, parameter: str) -> float:
        """A factor on the learning rate of the parameter with this name."""
        return 1.0

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        """Logits `[B, actions]` for one step of observations `[B, ...]`, and the next state."""
        raise NotImplementedError

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to minimise, and scalars to log."""
        raise NotImplementedError


def make_agent(spaces: Spaces, settings: AgentSettings) -> Agent:
    agent = import_object(BUILT_IN_AGENTS.get(settings.name, settings.name))(spaces, settings)
    if not isinstance(agent, Agent):
        raise UserError(f"agent.name: '{settings.name}' must be a subclass of rlaunch.api.Agent.")
    return agent
