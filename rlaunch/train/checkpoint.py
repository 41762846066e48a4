"""Checkpoints: atomic, versioned, and loaded without executing code."""

import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rlaunch.algos.agent import Agent
from rlaunch.algos.curiosity import MODULE_NAME as CURIOSITY
from rlaunch.algos.ppo_additions import REWARDS_SEEN
from rlaunch.common.errors import RunError, UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Spaces
from rlaunch.runs import migrations
from rlaunch.runs.checkpoints import is_sound, newest_sound
from rlaunch.runs.files import replacing
from rlaunch.runs.rundir import RunDir

CHECKPOINT_FORMAT = 2


class Tally(msgspec.Struct):
    """What training has counted so far."""

    step: int = 0
    updates: int = 0
    seconds: float = 0
    episodes: int = 0
    recent_returns: list[float] = []
    first_returns: list[float] = []
    best_return: float | None = None


class Checkpoint(msgspec.Struct, kw_only=True):
    format: int = CHECKPOINT_FORMAT
    profile: dict[str, Any]
    spaces: Spaces
    tally: Tally
    weights: dict[str, Any]  # the normaliser's statistics too
    optimizer: dict[str, Any]
    wrapper_state: dict[str, Any] = {}  # what wrappers such as `NormalizeObservation` had learned

    def settings(self) -> Profile:
        return msgspec.convert(self.profile, Profile)


def portable(state: Any) -> Any:
    """A copy with every tensor on the CPU, in types that `torch.load` reads on any machine without running code."""
    if isinstance(state, torch.Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, np.generic):
        return state.item()
    if isinstance(state, dict):
        return (Counter if isinstance(state, Counter) else dict)({key: portable(part) for key, part in state.items()})
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(map(portable, state))
    if state is None or type(state) in (bool, int, float, str, bytes):
        return state
    raise UserError(
        f"A checkpoint cannot hold a {type(state).__name__}, since loading it would run code. "
        "Keep only tensors, numbers and text in a state_dict."
    )


def save(checkpoint: Checkpoint, *paths: Path) -> None:
    content = msgspec.structs.asdict(checkpoint)
    content |= {name: msgspec.to_builtins(content[name]) for name in ("spaces", "tally")}
    content |= {name: portable(content[name]) for name in ("weights", "optimizer")}
    # Through memory, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        with replacing(path, durable=True) as file:
            file.write(buffer.getbuffer())


def load(path: Path) -> Checkpoint:
    problem = f"{path} is damaged, or is not an rlaunch checkpoint. Choose another."
    if not is_sound(path):
        raise UserError(problem)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        found = int(content["format"])
        if found <= CHECKPOINT_FORMAT:
            return msgspec.convert(migrations.checkpoint(content), Checkpoint)
    except Exception as error:
        raise UserError(problem) from error
    raise RunError(f"{path} has checkpoint format {found}. Upgrade rlaunch to open it.")


def load_latest(run: RunDir, tell: Callable[[str], object]) -> Checkpoint | None:
    step = newest_sound(run, tell)
    return None if step is None else load(run.checkpoint(step))


def best_return_saved(run: RunDir) -> float | None:
    """The score of `best.pt`, which may be newer than the checkpoint that training continues from."""
    try:
        return load(run.best_checkpoint).tally.best_return
    except UserError:  # missing or damaged
        return None


def restore_weights(agent: Agent, checkpoint: Checkpoint, env_id: str) -> None:
    theirs = checkpoint.settings()
    if theirs.agent.name != agent.settings.name:
        raise UserError(f"The checkpoint is of the agent '{theirs.agent.name}', not '{agent.settings.name}'.")
    if checkpoint.spaces != agent.spaces:
        was, now = checkpoint.spaces, agent.spaces
        raise UserError(
            f"The checkpoint is from {theirs.training_env.id}, with observations {was.shape} and {was.actions} "
            f"actions; {env_id} has {now.shape} and {now.actions}. Choose an environment of the same shape."
        )
    # These parts are no part of the policy, which carries over when they are added or left out.
    is_kept = {
        f"{CURIOSITY}.": theirs.agent.curiosity.variant == agent.settings.curiosity.variant,
        "reward_normaliser.": theirs.agent.normalises_rewards == agent.settings.normalises_rewards,
        # How many rewards a run has found says nothing of another task.
        REWARDS_SEEN: theirs.training_env.id == env_id
        and bool(theirs.agent.ppo.random_preferences) == bool(agent.settings.ppo.random_preferences),
    }
    fresh = tuple(part for part, kept in is_kept.items() if not kept)
    restored = {name: tensor for name, tensor in checkpoint.weights.items() if not name.startswith(fresh)}
    restored |= {name: tensor for name, tensor in agent.state_dict().items() if name.startswith(fresh)}
    saved, own = (
        {name: tuple(tensor.shape) for name, tensor in weights.items()} for weights in (restored, agent.state_dict())
    )
    if different := sorted(name for name in saved | own if saved.get(name) != own.get(name)):
        name = different[0]
        raise UserError(
            f"The checkpoint is of another network: {name} is {saved.get(name, 'absent')} there and "
            f"{own.get(name, 'absent')} here. Use the same `agent` settings."
        )
    agent.load_state_dict(restored)


def _reward_rule(profile: Profile) -> list[float]:
    return [bool(profile.agent.clip_rewards), profile.agent.reward_scale]


def save_replay(run: RunDir, profile: Profile, step: int, buffers: dict[str, Any]) -> None:
    """`buffers` hold arrays, which are written from where they lie."""
    tensors = tree_map_only(np.ndarray, torch.from_numpy, buffers)
    with replacing(run.replay) as file:
        torch.save(
            {"format": CHECKPOINT_FORMAT, "step": step, "rewards": _reward_rule(profile), "buffers": tensors}, file
        )


def load_replay(run: RunDir, profile: Profile, step: int) -> dict[str, Any]:
    """The buffers of `save_replay`, mapped from the file. A ValueError says why they do not serve at this `step`."""
    if not run.replay.exists():
        return {}
    if not is_sound(run.replay):
        raise ValueError("its file is damaged")
    saved = torch.load(run.replay, weights_only=True, mmap=True)
    if saved["step"] > step:
        raise ValueError("it is newer than the weights")
    if saved["rewards"] != _reward_rule(profile):
        raise ValueError("its rewards were clipped or scaled otherwise")
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, saved["buffers"])
