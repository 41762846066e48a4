"""FeUdal's goals: what they are worth, found by giving its worker other ones, and where on a map they point."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from rlaunch.algos.agent import Agent
from rlaunch.algos.feudal import FeUdal, FeudalState
from rlaunch.algos.rollout import State
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env

MAX_RECORDED_STEPS = 10_000
YELLOW = (255, 210, 0)
MAX_OPACITY = 0.8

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
    """Segments of the recorded goals `[T, B, D]`, each from a random environment and moment.

    They look like the manager's goals and change as smoothly, but say nothing about where the agent is. Exchanging the
    goals of environments that run side by side would not do, since those that start alike get goals that are alike.
    """

    def __init__(self, recorded: Tensor, length: int, seed: int) -> None:
        self._recorded, self._length = recorded, min(length, len(recorded))
        self._random, self._ahead = np.random.default_rng(seed), list[Tensor]()

    def __call__(self, goals: Tensor) -> Tensor:
        if not self._ahead:
            (steps, count, _), batch = self._recorded.shape, goals.shape[1]
            times = self._random.integers(steps - self._length + 1, size=batch) + np.arange(self._length)[:, None]
            columns = self._random.integers(count, size=batch)
            self._ahead = list(self._recorded[torch.from_numpy(times), torch.from_numpy(columns)].split(1))
        return self._ahead.pop(0)


@torch.inference_mode()
def goal_cosines(agent: Agent, env: Env, after: State) -> Array | None:
    """cos(s(cell) - s(now), g) for each cell of the first environment's map. `after` is the state that `act` gave.

    It is 0 where the agent cannot stand, and None unless the agent is FeUdal and the task has a map.
    """
    if not isinstance(agent, FeUdal) or (rows := env.envs[0].frames_by_cell()) is None:
        return None
    is_floor = np.array([[frame is not None for frame in row] for row in rows])
    stacks = [np.tile(frame, env.frames) for row in rows for frame in row if frame is not None]
    state = FeudalState(*after[: len(FeudalState._fields)])
    latents = agent.latent(agent.encoder(torch.from_numpy(np.stack(stacks))[None].to(state.goals.device)))[0]
    cosines = np.zeros(is_floor.shape)
    # The floor on a move's length keeps rounding from giving the agent's own cell a direction.
    moves = latents - state.latents[-1, 0]
    cosines[is_floor] = cosine_similarity(moves, state.goals[-1, :1], eps=1e-3).cpu().numpy()
    return cosines


def tinted(picture: Array, cosines: Array) -> Array:
    """The picture of a whole map, the yellower the more directly the goal points at a cell."""
    image = Image.fromarray(picture).convert("RGB")
    opacity = Image.fromarray((255 * MAX_OPACITY * cosines.clip(0, 1) ** 4).astype(np.uint8))
    image.paste(YELLOW, mask=opacity.resize(image.size, Image.Resampling.NEAREST))
    return np.asarray(image)
