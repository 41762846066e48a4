"""Shows on a task's map where FeUdal's goal points."""

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cosine_similarity

from rlaunch.algos.agent import Agent, State
from rlaunch.algos.feudal import FeUdal, FeudalState
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env

YELLOW = (255, 210, 0)
MAX_OPACITY = 0.8


@torch.inference_mode()
def goal_cosines(agent: Agent, env: Env, after: State) -> Array | None:
    """cos(s(cell) - s(now), g) for each cell of the first game's map. `after` is the state that `act` has just given.

    It is 0 where the agent cannot stand, and None unless the agent is FeUdal and the game has a map.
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
