"""An agent choosing actions, playing a batch of environments, and recording the steps."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import Agent
from rlaunch.algos.make import make_agent
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.algos.rollout import Rollout, State
from rlaunch.algos.settings import AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.base import Array, Episode, Step
from rlaunch.envs.batch import Env
from rlaunch.runs.rundir import RunDir
from rlaunch.train.environments import WorkerEnvs
from rlaunch.train.heartbeat import Heart
from rlaunch.train.traced import TracedStep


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

    def _pick(self, outputs: Array, observations: Array, epsilons: Array | float | None) -> Array:
        distribution, kind = self.agent.action_distribution, self.agent.spaces.action_kind
        scores = outputs[:, : distribution.size]
        if scores.shape[1] < distribution.size or (epsilons is not None and kind != "discrete"):
            raise _unfit_outputs(self.agent, outputs.shape[1])
        if self.agent.spaces.masked:  # also for an agent that knows nothing of masks, or whose outputs are NaN
            is_legal = observations[:, -distribution.size :] != 0
            scores = np.where(is_legal, np.nan_to_num(scores), -np.inf)
        if self._random is None:
            return distribution.mode(torch.from_numpy(scores)).numpy()
        if epsilons is None:
            return distribution.sample(scores, self._random)
        explores = self._random.random(len(scores)) < epsilons
        drawn = self.agent.spaces.random_actions(self._random, len(scores), observations)
        return np.where(explores, drawn, scores.argmax(1))

    def choose(self, observations: Array, starts: Array, state: State, epsilons: Array | None = None) -> Choice:
        """Call this with gradients off."""
        act = self._traced if self.agent.traceable else self._act
        result, *after = act(self._tensor(observations), self._tensor(starts), *state)
        outputs = result.cpu().numpy()
        actions = self._pick(outputs, observations, self.agent.epsilon if epsilons is None else epsilons)
        return Choice(actions, outputs, tuple(after))


class Player:
    def __init__(
        self, agent: Agent, env: Env, seed: int, greedy: bool = False, step: Callable[[Array], Step] | None = None
    ) -> None:
        """In training, `step` stands in for the environment's."""
        self.agent, self.env, self._step = agent, env, step or env.step
        self._policy = Policy(agent, seed, greedy)
        self.state = agent.initial_state(len(env.envs))
        self.starts = np.ones(len(env.envs), bool)

    def choose(self) -> Choice:
        return self._policy.choose(self.env.observations, self.starts, self.state)

    def step(self, choice: Choice) -> Step:
        step = self._step(choice.actions)
        self.starts = step.terminated | step.truncated
        self.rewards = learning_rewards(step.rewards, self.agent.settings)
        self.state = self.agent.remember(choice.state, choice.actions, self.rewards)
        return step


class RolloutBuffer:
    """A rollout while it is being played."""

    def __init__(self, length: int, observations: Array, starts: Array, state: State) -> None:
        self._observations = np.empty((length + 1, *observations.shape), observations.dtype)
        self._observations[0], self._starts = observations, [starts]
        self._steps: list[tuple[Array, ...]] = []
        self._finals: list[Array] = []
        with torch.inference_mode(False):  # training needs an ordinary tensor
            self._state = tuple(part.clone() for part in state)

    @property
    def steps_left(self) -> int:
        return len(self._observations) - len(self._starts)

    def add(
        self,
        actions: Array,
        outputs: Array,
        rewards: Array,
        truncated: Array,
        observations: Array,
        starts: Array,
        finals: Mapping[int, Array] | None = None,
    ) -> None:
        """What was chosen, and what came of it. `finals` are `Step.final_observations`."""
        if truncated.any():
            # Where an environment cannot give the final observation, the one before it stands in.
            before = self._observations[len(self._starts) - 1]
            self._finals += [(finals or {}).get(slot, before[slot]) for slot in np.flatnonzero(truncated).tolist()]
        self._observations[len(self._starts)] = observations
        self._starts.append(starts)
        self._steps.append((actions, rewards, truncated, outputs))

    def rollout(self, device: torch.device | str) -> Rollout:
        arrays = (self._observations, np.stack(self._starts), *map(np.stack, zip(*self._steps, strict=True)))
        observations, starts, actions, rewards, truncated, outputs = (torch.from_numpy(a).to(device) for a in arrays)
        state = tuple(part.to(device) for part in self._state)
        finals = torch.from_numpy(np.stack(self._finals)).to(device) if self._finals else None
        return Rollout(observations, starts, actions, rewards, truncated, state, outputs, final_observations=finals)


class Collector:
    """The playing half of a worker that has both the environments and the network."""

    def __init__(self, run: RunDir, profile: Profile, index: int, device: str, agent: Agent | None = None) -> None:
        name, self.device = f"worker-{index}", device
        self._envs = WorkerEnvs(run, profile, name, index)
        torch.manual_seed(self._envs.seed)
        self.agent = agent or make_agent(self._envs.env.spaces, profile.agent).to(device)
        self.player = Player(self.agent, self._envs.env, self._envs.seed, step=self._envs.step)
        self.statistics = RunningStatistics(self.agent, profile.agent)
        self.heart = Heart(run, name, self.device)
        self._began = (time.perf_counter(), time.process_time())

    def new_buffer(self) -> RolloutBuffer:
        player = self.player
        return RolloutBuffer(self.agent.settings.rollout, player.env.observations, player.starts, player.state)

    @torch.inference_mode()
    def play(self, buffer: RolloutBuffer, steps: int, global_step: int) -> list[Episode]:
        player, episodes = self.player, []
        self._began = (time.perf_counter(), time.process_time())
        for _ in range(steps):
            choice = player.choose()
            self.heart.beat("inference")
            step = player.step(choice)
            outcome = (player.rewards, step.truncated, step.observations, player.starts, step.final_observations)
            buffer.add(choice.actions, choice.outputs, *outcome)
            episodes += step.episodes
            self._envs.observe(global_step)
            self.heart.beat("environment")
        return episodes

    def cpu_share(self) -> float:
        """Of a core, since the latest `play` began."""
        return (time.process_time() - self._began[1]) / (time.perf_counter() - self._began[0])
