"""A run's trained agent: loaded for eval, watch and export, and as `load_policy` gives it to the user's own loop."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import make_agent
from rlaunch.common.errors import RunError, UserError
from rlaunch.common.references import import_object
from rlaunch.config.schema import Profile
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env, drop_oldest_frame
from rlaunch.envs.make import make_env, make_plain_env
from rlaunch.envs.observations import Observer, Reader
from rlaunch.envs.wrappers import After, mask_in, mask_method
from rlaunch.play.untrusted import CodeCheck
from rlaunch.runs import home, migrations
from rlaunch.runs.checkpoints import newest_sound
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted
from rlaunch.train import checkpoint
from rlaunch.train.player import Choice, Player, Policy, learning_rewards

DEFAULT_MAX_STEPS = 108_000


class PlayOptions(Struct):
    checkpoint: str = "latest"
    env_id: str | None = None
    seed: int = 0
    greedy: bool = False
    episodes: int | None = None
    max_steps: int | None = None
    start_levels: list[int] = []
    num_levels: int | None = None
    goals: str | None = None
    trust: bool = False


def _locate_checkpoint(run: RunDir, choice: str, tell: Callable[[str], object]) -> Path:
    if choice.lower() not in ("best", "latest"):
        if not os.path.isfile(path := Path(choice).expanduser()):
            raise UserError(f"--checkpoint: there is no file {choice}. Give best, latest or a checkpoint's path.")
        return path
    if choice.lower() == "best":
        if run.best_checkpoint.exists():
            return run.best_checkpoint
        tell("Too few episodes have ended to name a best checkpoint, so the latest is used.")
    if (step := newest_sound(run, tell)) is None:
        raise RunError(f"{run.name} has no checkpoint yet. See `rlaunch status {run.name}`.")
    return run.checkpoint(step)


def _was_saved_here(path: Path) -> bool:
    """A trusted run's own checkpoints are, but not the one that it inherited, nor any file that is played with it."""
    path = path.resolve()
    owner = RunDir(path.parent.parent)
    return path.parent == owner.checkpoints and path != owner.inherited_checkpoint and is_trusted(owner)


def prepare_player(path: str, given: dict[str, Any]) -> tuple[RunDir, PlayOptions]:
    """For a process that does nothing but play."""
    torch.set_num_threads(1)  # sums in another order could change an action
    run, options = RunDir(Path(path)), msgspec.convert(given, PlayOptions)
    if not (options.trust or is_trusted(run)):
        # Started inside the run's folder, a library's optional import could find one of the run's files.
        sys.path[:] = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(run.path.resolve())]
    return run, options


class Trained:
    def __init__(self, run: RunDir, options: PlayOptions, way_to_trust: str = "add --trust") -> None:
        self.notes = list[str]()
        self.path = _locate_checkpoint(run, options.checkpoint, self.notes.append)
        self.saved, self._greedy = checkpoint.load(self.path), options.greedy
        try:
            self.profile = profile = msgspec.convert(migrations.profile(self.saved.profile), Profile)
        except msgspec.ValidationError as error:
            raise UserError(f"{self.path} has settings that this rlaunch cannot read: {str(error)!r}.") from None
        self.wrapper_state: dict[str, Any] = self.saved.wrapper_state
        trained_on = profile.training_env
        env_id = options.env_id or trained_on.id
        self.env_settings = replace(
            trained_on,
            id=env_id,
            options=trained_on.options if env_id == trained_on.id else {},
            max_steps=options.max_steps or trained_on.max_steps or DEFAULT_MAX_STEPS,
        )
        if not (options.trust or _was_saved_here(self.path)):
            CodeCheck(run, way_to_trust).check(profile.agent, self.env_settings, options.env_id is not None)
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
        env = make_env(settings, seeds, render, state=self.wrapper_state)
        return Player(self.agent_for(env), env, seeds[0], self._greedy)


class TrainedPolicy:
    """Plays one environment at a time, as `rlaunch eval` does."""

    def __init__(self, trained: Trained, seed: int | None = None) -> None:
        self.env_settings, self.step = trained.env_settings, trained.saved.tally.step
        self.wrapper_state, self._max_steps = trained.wrapper_state, trained.profile.training_env.max_steps
        env = make_env(self.env_settings, [0], seed_globals=False)
        try:
            with torch.random.fork_rng(devices=[]):  # a new network draws its first weights from the user's generator
                self.agent = trained.agent_for(env)
            self.takes_rewards = "rewards" in self.agent.remembers
        finally:
            env.close()
        self.frames, self.action_space = env.frames, env.action_space
        self.observer = env.observer or Observer([Reader(shape=env.frame_shape, dtype=str(env.observations.dtype))])
        self._augment = make_augmenter(self.env_settings.augment, 0, training=False)
        seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self._policies = {greedy: Policy(self.agent, seed, greedy) for greedy in (False, True)}
        self._latest_mask: Any = None
        self.reset()

    def reset(self) -> None:
        """Call this whenever the environment is reset."""
        self._choice: Choice | None = None
        self._latest_step: tuple[Any, ...] | None = None  # of an environment from `make_env`

    def make_env(self, **options: Any) -> Any:
        """The Gymnasium environment that it was trained on, inside its wrappers. `options` add to `env.options`."""
        settings = replace(self.env_settings, options=self.env_settings.options | options)
        env = make_plain_env(settings, self.wrapper_state)
        if self._max_steps and hasattr(env, "unwrapped"):
            env = import_object("gymnasium.wrappers:TimeLimit")(env, self._max_steps)
        for method in ("reset", "step"):
            After(env, method, partial(self._note, mask_method(env)))
        return env

    def _note(self, ask_mask: Callable[[], Any] | None, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """What an environment from `make_env` has just given, besides the observation."""
        self._latest_step = result if len(result) == 5 else None
        if self.observer.takes_mask and not (self._latest_step and result[2]):
            self._latest_mask = mask_in(result[-1]) if ask_mask is None else ask_mask()
            self._latest_mask = np.ones(self.action_space.outputs) if self._latest_mask is None else self._latest_mask
        return result

    def _last_outcome(self, observation: Any, reward: float | None) -> tuple[float, bool]:
        """The last action's reward as the agent got it in training, and whether it lost a life."""
        step, self._latest_step = self._latest_step, None
        if step and (reward is None or step[0] is observation):
            given = step[1] if reward is None or "wrapped_reward" in step[4] else reward
            return step[4].get("wrapped_reward", given), bool(step[4].get("lost_life"))
        if reward is None and self.takes_rewards:
            raise UserError(
                f"{self.agent.settings.name} reads the reward of its last action. Pass it, as in "
                "`policy.act(observation, reward=reward)`, or step the environment that `policy.make_env()` gives."
            )
        return 0.0 if reward is None else reward, False

    @property
    def outputs(self) -> Array:
        """What the latest action was chosen from: logits, action values, or means and log standard deviations."""
        if self._choice is None:
            raise UserError("There are no outputs before the first `act` of an episode.")
        return self._choice.outputs[0, : self.agent.action_distribution.size]

    def _frame(self, observation: Any, mask: Any) -> Array:
        if self._choice is None:
            try:
                self.observer.check(observation)
            except UserError as error:
                wrapped = " It was trained inside env.wrappers." * bool(self.env_settings.wrappers)
                raise UserError(f"{error}{wrapped} `policy.make_env()` gives the environment that fits.") from None
        mask, self._latest_mask = self._latest_mask if mask is None else mask, None
        if mask is None and self.observer.takes_mask:
            raise UserError(
                "This policy was trained with an action mask. Pass it, as in `policy.act(observation, mask=mask)`, "
                "or step the environment that `policy.make_env()` gives."
            )
        return self.observer.frame(observation, mask)

    @torch.no_grad()
    def act(self, observation: Any, greedy: bool = False, reward: float | None = None, mask: Any = None) -> Any:
        """The action for the environment's `step`.

        `reward` is what the last action earned, which only agents such as R2D2 read. `mask` says which actions are
        legal, where the observation does not. An environment from `make_env` hands both over by itself.
        """
        frame, before = self._frame(observation, mask), self._choice
        if before is None:
            self._stack, state, starts = np.tile(frame, self.frames)[None], self.agent.initial_state(1), True
        else:
            reward, starts = self._last_outcome(observation, reward)
            drop_oldest_frame(self._stack, frame.shape[-1])
            self._stack[0, ..., -frame.shape[-1] :] = frame
            rewards = np.array(reward, np.float32).reshape(1)
            state = self.agent.remember(before.state, before.actions, learning_rewards(rewards, self.agent.settings))
        seen = self._augment(self._stack) if self._augment else self._stack
        self._choice = self._policies[bool(greedy)].choose(seen, np.array([starts]), state)
        return self.action_space.native(self._choice.actions)[0]


def load_policy(
    run: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "latest", *, seed: int | None = None,
    trust: bool = False,
) -> TrainedPolicy:  # fmt: skip
    """The policy of the run with this name or folder. `checkpoint` is best, latest or a file."""
    options = PlayOptions(checkpoint=os.fspath(checkpoint), trust=trust)
    trained = Trained(home.find_run(os.fspath(run)), options, "pass trust=True")
    for note in trained.notes:
        print(note, file=sys.stderr)
    return TrainedPolicy(trained, seed)
