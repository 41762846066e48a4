"""An agent choosing actions, and playing a batch of environments."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlaunch.algos.agent import Agent, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Array, Env, Step


def learning_rewards(rewards: Array, settings: AgentSettings) -> Array:
    return (rewards.clip(-1, 1) if settings.clip_rewards else rewards) * np.float32(settings.reward_scale)


class _Acting(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, observations: Tensor, starts: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        outputs, after = self.agent.act(observations, starts, state)
        return outputs, *after


class Choice(NamedTuple):
    actions: Array
    outputs: Array
    state: State


class Policy:
    def __init__(self, agent: Agent, batch: int, seed: int, greedy: bool = False) -> None:
        self.agent, self.device = agent, next(agent.parameters()).device
        self._random = None if greedy else np.random.default_rng(seed)
        self._act: nn.Module = _Acting(agent)
        self._traced = self._act
        if agent.settings.trace:
            observations = np.zeros((batch, *agent.spaces.shape), np.uint8 if agent.spaces.is_image else np.float32)
            inputs = (self._tensor(observations), self._tensor(np.ones(batch, bool)), *agent.initial_state(batch))
            # A trace shares the agent's weights. It takes 50 ms, and saves a fifth of each acting step.
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                self._traced = torch.jit.trace(self._act, inputs, check_trace=False)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _pick(self, scores: Array, epsilons: Array | float | None) -> Array:
        if self._random is None:
            return scores.argmax(1)
        if epsilons is None:
            # Gumbel-max sampling: cheaper than softmax and multinomial, and NaN logits do not raise.
            return (scores + self._random.gumbel(size=scores.shape)).argmax(1)
        count, choices = scores.shape
        explores = self._random.random(count) < epsilons
        return np.where(explores, self._random.integers(choices, size=count), scores.argmax(1))

    def choose(self, observations: Array, starts: Array, state: State, epsilons: Array | None = None) -> Choice:
        """Call this with gradients off."""
        act = self._traced if self.agent.traceable else self._act
        result, *after = act(self._tensor(observations), self._tensor(starts), *state)
        outputs, agent = result.cpu().numpy(), self.agent
        actions = self._pick(outputs[:, : agent.spaces.actions], agent.epsilon if epsilons is None else epsilons)
        return Choice(actions, outputs, tuple(after))


class Player:
    def __init__(self, agent: Agent, env: Env, seed: int, greedy: bool = False) -> None:
        self.agent, self.env = agent, env
        self._policy = Policy(agent, len(env.games), seed, greedy)
        self.state = agent.initial_state(len(env.games))
        self.starts = np.ones(len(env.games), bool)

    def choose(self) -> Choice:
        return self._policy.choose(self.env.observations, self.starts, self.state)

    def step(self, choice: Choice) -> Step:
        step = self.env.step(choice.actions.tolist())
        self.starts = step.terminated | step.truncated
        self.rewards = learning_rewards(step.rewards, self.agent.settings)
        self.state = self.agent.remember(choice.state, choice.actions, self.rewards)
        return step
