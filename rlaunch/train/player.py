"""An agent playing a batch of environments."""

import warnings

import numpy as np
import torch
from torch import Tensor, nn

from rlaunch.algos.agent import Agent
from rlaunch.envs.base import Env, Step


def derive_seeds(count: int, *origin: int) -> list[int]:
    """Independent seeds, so that run 0's second worker never repeats run 1's first."""
    return np.random.SeedSequence(origin).generate_state(count).tolist()


class _Acting(nn.Module):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, observations: Tensor, starts: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        logits, after = self.agent.act(observations, starts, state)
        return logits, *after


class Player:
    def __init__(self, agent: Agent, env: Env, seed: int, greedy: bool = False) -> None:
        self.agent, self.env = agent, env
        self.device = next(agent.parameters()).device
        self.state = agent.initial_state(len(env.games))
        self.starts = np.ones(len(env.games), bool)
        self._random = None if greedy else np.random.default_rng(seed)
        self._act: nn.Module = _Acting(agent)
        if agent.settings.trace:
            # A trace shares the agent's weights. It takes 50 ms, and saves a fifth of each acting step.
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                self._act = torch.jit.trace(self._act, self._inputs(), check_trace=False)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _inputs(self) -> tuple[Tensor, ...]:
        return self.tensor(self.env.observations), self.tensor(self.starts), *self.state

    def choose(self) -> list[int]:
        """Call this with gradients off."""
        logits, *state = self._act(*self._inputs())
        self.state = tuple(state)
        scores = logits.cpu().numpy()
        # Gumbel-max sampling: cheaper than softmax and multinomial, and NaN logits do not raise.
        noise = 0 if self._random is None else self._random.gumbel(size=scores.shape)
        return (scores + noise).argmax(1).tolist()

    def step(self, actions: list[int]) -> Step:
        step = self.env.step(actions)
        self.starts = step.terminated | step.truncated
        return step
