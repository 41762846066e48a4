"""`load_policy`: a trained agent with its preprocessing and its memory, for the user's own loop."""

import os
from typing import Any

import numpy as np
import torch

from rlaunch.algos.agent import Agent
from rlaunch.common.errors import UserError
from rlaunch.envs.augment import make_augmenter
from rlaunch.envs.base import Array, drop_oldest_frame
from rlaunch.envs.batch import Env
from rlaunch.envs.make import make_env, make_plain_env
from rlaunch.envs.observations import Observer, Reader
from rlaunch.play.trained import PlayOptions, Trained
from rlaunch.runs import home
from rlaunch.train.rollout.player import Choice, Policy, learning_rewards

REWARD_SAMPLES = 50


def _usual_reward(env: Env) -> float:
    random = np.random.default_rng(0)
    return float(np.median([env.step(env.spaces.random_actions(random, 1)).rewards for _ in range(REWARD_SAMPLES)]))


class TrainedPolicy:
    """Plays one environment at a time, as `rlaunch eval` does."""

    def __init__(self, trained: Trained, seed: int | None = None) -> None:
        self.env_settings, self.step = trained.env_settings, trained.saved.tally.step
        env = make_env(self.env_settings, [0], seed_globals=False)
        try:
            with torch.random.fork_rng(devices=[]):  # a new network draws its first weights from the user's generator
                self.agent = trained.agent_for(env)
            self.takes_rewards = type(self.agent).remember is not Agent.remember
            self._usual_reward = _usual_reward(env) if self.takes_rewards else 0.0
        finally:
            env.close()
        self.frames, self.action_space = env.frames, env.action_space
        self.observer = env.observer or Observer([Reader(shape=env.frame_shape, dtype=str(env.observations.dtype))])
        self._augment = make_augmenter(self.env_settings.augment, 0, training=False)
        seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self._policies = {greedy: Policy(self.agent, seed, greedy) for greedy in (False, True)}
        self.reset()

    def reset(self) -> None:
        """Call this whenever the environment is reset."""
        self._choice: Choice | None = None

    def make_env(self, **options: Any) -> Any:
        """The Gymnasium environment that it was trained on, inside its wrappers. `options` add to `env.options`."""
        return make_plain_env(self.env_settings, options)

    @property
    def outputs(self) -> Array:
        """What the latest action was chosen from: logits, action values, or means and log standard deviations."""
        if self._choice is None:
            raise UserError("There are no outputs before the first `act` of an episode.")
        return self._choice.outputs[0, : self.agent.action_distribution.size]

    def _frame(self, observation: Any) -> Array:
        if self._choice is None:
            try:
                self.observer.check(observation)
            except UserError as error:
                wrapped = " It was trained inside env.wrappers." * bool(self.env_settings.wrappers)
                raise UserError(f"{error}{wrapped} `policy.make_env()` gives the environment that fits.") from None
        return self.observer.frame(observation)

    @torch.no_grad()
    def act(self, observation: Any, greedy: bool = False, reward: float | None = None) -> Any:
        """The action for the environment's `step`.

        `reward` is what the last action earned. Only agents such as R2D2 read it, and without it they are given the
        reward that is usual in their environment.
        """
        frame, before = self._frame(observation), self._choice
        if before is None:
            self._stack, state = np.tile(frame, self.frames)[None], self.agent.initial_state(1)
        else:
            drop_oldest_frame(self._stack, frame.shape[-1])
            self._stack[0, ..., -frame.shape[-1] :] = frame
            rewards = np.array([self._usual_reward if reward is None else reward], np.float32)
            state = self.agent.remember(before.state, before.actions, learning_rewards(rewards, self.agent.settings))
        seen = self._augment(self._stack) if self._augment else self._stack
        self._choice = self._policies[bool(greedy)].choose(seen, np.array([before is None]), state)
        return self.action_space.native(self._choice.actions)[0]


def load_policy(
    run: str | os.PathLike[str], checkpoint: str | os.PathLike[str] = "latest", *, seed: int | None = None,
    trust: bool = False,
) -> TrainedPolicy:  # fmt: skip
    """The policy of the run with this name or folder. `checkpoint` is best, latest or a file."""
    options = PlayOptions(checkpoint=os.fspath(checkpoint), trust=trust)
    return TrainedPolicy(Trained(home.find_run(os.fspath(run)), options, "pass trust=True"), seed)
