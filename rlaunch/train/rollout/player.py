"""An agent choosing actions, and playing a batch of environments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import Agent, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array, Env, Step
from rlaunch.train.rollout.traced import TracedStep


def learning_rewards(rewards: Array, settings: AgentSettings) -> Array:
    return (rewards.clip(-1, 1) if settings.clip_rewards else rewards) * np.float32(settings.reward_scale)


def _unfit_outputs(agent: Agent, columns: int) -> UserError:
    name, spaces = agent.settings.name, agent.spaces
    if agent.epsilon is not None and spaces.action_kind != "discrete":
        return UserError(f"{name} sets `epsilon`, which needs Discrete actions. Choose another agent or environment.")
    box = spaces.action_kind == "box"
    needed = "the means and then the log standard deviations of the Box action" if box else "a logit for each choice"
    return UserError(
        f"The `act` of {name} gave {columns} column(s). It must give {agent.action_distribution.size}: {needed}."
    )


class Choice(NamedTuple):
    actions: Array
    outputs: Array
    state: State


class Policy:
    def __init__(self, agent: Agent, seed: int, greedy: bool = False) -> None:
        self.agent, self.device = agent, next(agent.parameters()).device
        self._random = None if greedy else np.random.default_rng(seed)
        self._traced = TracedStep(self._act, agent) if agent.settings.trace else self._act

    def _act(self, observations: Tensor, starts: Tensor, *state: Tensor) -> Sequence[Tensor]:
        outputs, after = self.agent.act(observations, starts, state)
        return outputs, *after

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _pick(self, outputs: Array, epsilons: Array | float | None) -> Array:
        distribution, kind = self.agent.action_distribution, self.agent.spaces.action_kind
        scores = outputs[:, : distribution.size]
        if scores.shape[1] < distribution.size or (epsilons is not None and kind != "discrete"):
            raise _unfit_outputs(self.agent, outputs.shape[1])
        if self._random is None:
            return distribution.mode(torch.from_numpy(scores)).numpy()
        if epsilons is None:
            return distribution.sample(scores, self._random)
        count, choices = scores.shape
        explores = self._random.random(count) < epsilons
        return np.where(explores, self._random.integers(choices, size=count), scores.argmax(1))

    def choose(self, observations: Array, starts: Array, state: State, epsilons: Array | None = None) -> Choice:
        """Call this with gradients off."""
        act = self._traced if self.agent.traceable else self._act
        result, *after = act(self._tensor(observations), self._tensor(starts), *state)
        outputs = result.cpu().numpy()
        actions = self._pick(outputs, self.agent.epsilon if epsilons is None else epsilons)
        return Choice(actions, outputs, tuple(after))


class Player:
    def __init__(self, agent: Agent, env: Env, seed: int, greedy: bool = False) -> None:
        self.agent, self.env = agent, env
        self._policy = Policy(agent, seed, greedy)
        self.state = agent.initial_state(len(env.games))
        self.starts = np.ones(len(env.games), bool)

    def choose(self) -> Choice:
        return self._policy.choose(self.env.observations, self.starts, self.state)

    def step(self, choice: Choice) -> Step:
        step = self.env.step(choice.actions)
        self.starts = step.terminated | step.truncated
        self.rewards = learning_rewards(step.rewards, self.agent.settings)
        self.state = self.agent.remember(choice.state, choice.actions, self.rewards)
        return step
