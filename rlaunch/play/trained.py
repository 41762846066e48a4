"""A run's trained agent, ready to play."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.algos.make import make_agent
from rlaunch.common.errors import RunError, UserError
from rlaunch.envs.make import make_env
from rlaunch.runs.checkpoints import newest_sound
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.rollout.player import Player

DEFAULT_MAX_STEPS = 108_000


class PlayOptions(Struct):
    checkpoint: str = "latest"
    env_id: str | None = None
    seed: int = 0
    greedy: bool = False
    episodes: int | None = None
    max_steps: int | None = None
    output: str | None = None
    fps: float = 15
    start_levels: list[int] = []
    num_levels: int | None = None


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


def locate_checkpoint(run: RunDir, choice: str) -> Path:
    if choice.lower() not in ("best", "latest"):
        if not os.path.isfile(path := Path(choice).expanduser()):
            raise UserError(f"--checkpoint: there is no file {choice}. Give best, latest or a checkpoint's path.")
        return path
    if choice.lower() == "best":
        if run.best_checkpoint.exists():
            return run.best_checkpoint
        _tell("Too few episodes have ended to name a best checkpoint, so the latest is used.")
    if (step := newest_sound(run, _tell)) is None:
        raise RunError(f"{run.path.name} has no checkpoint yet. See `rlaunch status {run.path.name}`.")
    return run.checkpoint(step)


class Trained:
    def __init__(self, run: RunDir, options: PlayOptions) -> None:
        torch.set_num_threads(1)  # sums in another order could change an action
        sys.path.append(run.manifest().cwd)  # where its `module:name` references were found
        self.path = locate_checkpoint(run, options.checkpoint)
        self.saved, self._greedy = checkpoint.load(self.path), options.greedy
        self._profile = self.saved.settings()
        trained_on = self._profile.training_env
        env_id = options.env_id or trained_on.id
        self.env_settings = replace(
            trained_on,
            id=env_id,
            options=trained_on.options if env_id == trained_on.id else {},
            max_steps=options.max_steps or trained_on.max_steps or DEFAULT_MAX_STEPS,
        )

    def player(self, seeds: Sequence[int], render: bool = False, levels: tuple[int, int] | None = None) -> Player:
        """`levels` are Procgen's first level and their number."""
        settings = self.env_settings
        if levels:
            settings = replace(settings, procgen=replace(settings.procgen, start_level=levels[0], num_levels=levels[1]))
        try:
            env = make_env(settings, seeds, render)
            agent = make_agent(env.spaces, self._profile.agent)
        except ModuleNotFoundError as error:
            raise UserError(f"{error}. Work in the folder that holds it, or install it.") from None
        checkpoint.restore_weights(agent, self.saved, self.env_settings.id)
        return Player(agent.eval(), env, seeds[0], self._greedy)
