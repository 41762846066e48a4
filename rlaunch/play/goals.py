"""`rlaunch eval --goals`: what a manager's goals are worth, found by giving its worker other ones."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from rlaunch.algos.agent import Agent
from rlaunch.common.errors import UserError

MAX_RECORDED_STEPS = 10_000

# Takes the manager's goals for one step, `[1, B, D]`, and gives those that the worker gets.
GoalFilter = Callable[[Tensor], Tensor]


def filter_goals(agent: Agent, goal_filter: GoalFilter) -> None:
    outlet = getattr(agent, "goal_outlet", None)
    if not isinstance(outlet, nn.Module):
        raise UserError(f"--goals is for FeUdal, and the agent {agent.settings.name} sets no goals. Leave it out.")
    outlet.register_forward_hook(lambda _module, _inputs, goals: goal_filter(goals))
    agent.traceable = False


class Recorder:
    """Lets the manager's goals pass, and keeps them."""

    def __init__(self) -> None:
        self.steps: list[Tensor] = []

    def __call__(self, goals: Tensor) -> Tensor:
        if len(self.steps) < MAX_RECORDED_STEPS:
            self.steps.append(goals)
        return goals


def constant(recorded: Tensor) -> GoalFilter:
    """The mean direction of the recorded goals `[T, B, D]`, which is the one goal nearest to them all."""
    goal = normalize(recorded.mean((0, 1)), dim=-1)
    return lambda goals: goal.expand_as(goals)


class Shuffled:
    """Stretches of the recorded goals `[T, B, D]`, each from a random game and moment.

    They look like the manager's goals and change as smoothly, but say nothing about where the agent is. Exchanging the
    goals of games that run side by side would not do, since games that start alike get goals that are alike.
    """

    def __init__(self, recorded: Tensor, stretch: int, seed: int) -> None:
        self._recorded, self._stretch = recorded, min(stretch, len(recorded))
        self._random, self._ahead = np.random.default_rng(seed), list[Tensor]()

    def __call__(self, goals: Tensor) -> Tensor:
        if not self._ahead:
            (steps, games, _), batch = self._recorded.shape, goals.shape[1]
            times = self._random.integers(steps - self._stretch + 1, size=batch) + np.arange(self._stretch)[:, None]
            columns = self._random.integers(games, size=batch)
            self._ahead = list(self._recorded[torch.from_numpy(times), torch.from_numpy(columns)].split(1))
        return self._ahead.pop(0)
