"""Applies gradients to an agent."""

import math

import torch
from torch import Tensor

from rlaunch.algos.agent import Agent
from rlaunch.algos.curiosity import relative_rate
from rlaunch.algos.optimizers import learning_rate_at, make_optimizer
from rlaunch.algos.settings import OptimizerSettings
from rlaunch.train.flat import FlatWeights


class Updater:
    def __init__(self, agent: Agent, settings: OptimizerSettings, last_step: int | None = None) -> None:
        """With `optimizer.anneal`, the learning rate falls in a straight line to 0 at `last_step`."""
        self._last_step = last_step if settings.anneal else None
        self.agent, self._settings, self.weights = agent, settings, FlatWeights(agent)
        named = self.weights.named
        self.optimizer = make_optimizer(self.weights.trainable, settings, [p.shape for p in named.values()])
        self._rates = torch.cat([p.new_full((p.numel(),), relative_rate(agent, name)) for name, p in named.items()])

    def learning_rate(self, step: int) -> float:
        left = max(1 - step / self._last_step, 0) if self._last_step else 1
        return left * learning_rate_at(step, self._settings)

    def apply(self, gradient: Tensor, step: int) -> float:
        """Returns the gradient's norm. Where that is not finite, nothing has changed."""
        norm = float(torch.linalg.vector_norm(gradient))
        if math.isfinite(norm):
            clipped = gradient * min(1.0, self._settings.max_gradient_norm / (norm + 1e-6))
            self.optimizer.step(clipped, self._rates * self.learning_rate(step))
            self.agent.after_update(self.optimizer.updates)
        return norm
