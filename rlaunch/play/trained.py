"""A run's trained agent, ready to play."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import make_agent
from rlaunch.common.errors import RunError, UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.batch import Env
from rlaunch.envs.make import make_env
from rlaunch.envs.settings import as_trained
from rlaunch.play.vetting import Vetting
from rlaunch.runs.checkpoints import newest_sound
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted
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
    goals: str | None = None
    trust: bool = False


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
        raise RunError(f"{run.name} has no checkpoint yet. See `rlaunch status {run.name}`.")
    return run.checkpoint(step)


def _was_saved_here(path: Path) -> bool:
    """A trusted run's own checkpoints are, but not the one that it inherited, nor any file that is played with it."""
    path = path.resolve()
    owner = RunDir(path.parent.parent)
    return path.parent == owner.checkpoints and path != owner.inherited_checkpoint and is_trusted(owner)


def prepare_player(path: str, encoded_options: str = "{}") -> tuple[RunDir, PlayOptions]:
    """For a process that does nothing but play."""
    torch.set_num_threads(1)  # sums in another order could change an action
    run, options = RunDir(Path(path)), msgspec.json.decode(encoded_options, type=PlayOptions)
    if not (options.trust or is_trusted(run)):
        # Started inside the run's folder, a library's optional import could find one of the run's files.
        sys.path[:] = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(run.path.resolve())]
    return run, options


class Trained:
    def __init__(self, run: RunDir, options: PlayOptions, way_to_trust: str = "add --trust") -> None:
        self.path = locate_checkpoint(run, options.checkpoint)
        self.saved, self._greedy = checkpoint.load(self.path), options.greedy
        try:
            self.profile = profile = msgspec.convert(as_trained(self.saved.profile), Profile)
        except msgspec.ValidationError as error:
            raise UserError(f"{self.path} has settings that this rlaunch cannot read: {str(error)!r}.") from None
        trained_on = profile.training_env
        env_id = options.env_id or trained_on.id
        self.env_settings = replace(
            trained_on,
            id=env_id,
            options=trained_on.options if env_id == trained_on.id else {},
            max_steps=options.max_steps or trained_on.max_steps or DEFAULT_MAX_STEPS,
        )
        if not (options.trust or _was_saved_here(self.path)):
            Vetting(run, way_to_trust).check(profile.agent, self.env_settings, options.env_id is not None)
        elif options.trust or is_trusted(run):
            folder = os.path.join(run.manifest().cwd, os.path.expanduser(profile.cwd or ""))
            if folder not in sys.path:
                sys.path.append(folder)  # where its `module:name` references were found

    def agent_for(self, env: Env) -> Agent:
        try:
            agent = make_agent(env.spaces, self.profile.agent)
        except ModuleNotFoundError as error:
            raise UserError(f"{error}. Work in the folder that holds it, or install it.") from None
        checkpoint.restore_weights(agent, self.saved, self.env_settings.id)
        return agent.eval()

    def player(self, seeds: Sequence[int], render: bool = False, levels: tuple[int, int] | None = None) -> Player:
        """`levels` are Procgen's first level and their number."""
        settings = self.env_settings
        if levels:
            settings = replace(settings, procgen=replace(settings.procgen, start_level=levels[0], num_levels=levels[1]))
        torch.manual_seed(seeds[0])  # an environment or a user's agent may draw from it
        env = make_env(settings, seeds, render)
        return Player(self.agent_for(env), env, seeds[0], self._greedy)
