"""What a training loop asks of an agent."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Array, Spaces

State = tuple[Tensor, ...]


class Rollout(NamedTuple):
    """T steps of B environments, time first."""

    observations: Tensor  # [T+1, B, ...]
    starts: Tensor  # [T+1, B], true at an episode's first observation
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B], clipped and scaled as the profile says
    truncated: Tensor  # [T, B], true where a time limit ended the episode
    state: State  # before the first observation
    outputs: Tensor | None = None  # [T, B, ...], what `act` gave
    weights: Tensor | None = None  # [B], importance weights from a replay buffer
    game_rewards: Tensor | None = None  # [T, B], where curiosity has changed `rewards`

    def columns(self, chosen: slice | Tensor) -> "Rollout":
        """Some of the environments, for an agent whose state has the batch first."""
        timed = (part[:, chosen] for part in self[:5])
        outputs = None if self.outputs is None else self.outputs[:, chosen]
        return Rollout._make((*timed, tuple(part[chosen] for part in self.state), outputs, None, None))


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """The reverse of `Rollout.columns`."""
    timed = (torch.cat(parts, 1) for parts in zip(*(rollout[:5] for rollout in rollouts), strict=True))
    outputs = torch.cat([rollout.outputs for rollout in rollouts if rollout.outputs is not None], 1)
    return Rollout._make((*timed, join_states([rollout.state for rollout in rollouts]), outputs, None, None))


def join_states(states: Sequence[State]) -> State:
    return states[0] if len(states) == 1 else tuple(map(torch.cat, zip(*states, strict=True)))


class Agent(nn.Module):
    # Where this is set, `act` gives action values, and the best is taken but for this share of steps.
    epsilon: float | None = None
    # False once `act` changes in more than its weights, which a trace of it would miss.
    traceable = True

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
        """Logits `[B, actions]` for one step of observations `[B, ...]`, and the next state.

        Columns after the logits come back in `Rollout.outputs`.
        """
        raise NotImplementedError

    def remember(self, state: State, actions: Array, rewards: Array) -> State:
        """The state once the actions `[B]` have been taken and have earned their rewards."""
        return state

    def after_update(self, updates: int) -> None:
        """Called where the optimizer is, after each of its steps."""

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to minimise, and scalars to log."""
        raise NotImplementedError


class RandomAgent(Agent):
    """The baseline that learns nothing."""

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__(spaces, settings)
        self.unused = nn.Parameter(torch.zeros(1))  # a loop needs something to optimise

    def act(self, observations: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        return torch.zeros(len(starts), self.spaces.actions), state

    def loss(self, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
        return 0 * self.unused.sum(), {}
