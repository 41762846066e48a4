"""Normalisation of observations and rewards.

Running statistics are kept as moments: a count, a sum and a sum of squares. Moments add up, so each worker measures
its own rollouts, and the process that owns the weights adds them. The scales that follow are float32 buffers of the
agent, so they travel and are saved with its weights, and nothing changes them in evaluation.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Part, Spaces

MAX_NORMALISED = 10
MIN_DEVIATION = 1e-6


def moments(samples: Tensor) -> Tensor:
    """`[3, ...]` from `[N, ...]`."""
    samples = samples.double()
    total = samples.sum(0)
    return torch.stack([torch.full_like(total, len(samples)), total, samples.square().sum(0)])


def mean_and_deviation(sums: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = sums[1:] / sums[0]
    return mean, (square - mean.square()).clamp(min=0).sqrt()


def _inverse(deviation: Tensor) -> Tensor:
    """What has not varied yet keeps its scale."""
    return torch.where(deviation > MIN_DEVIATION, 1 / deviation, 1.0)


def split_parts(observations: Tensor, spaces: Spaces) -> list[Tensor]:
    """A view `[..., frames, *part.shape]` of each of `spaces.parts`."""
    if spaces.is_image:
        return [observations.unflatten(-1, (-1, spaces.parts[0].shape[-1])).movedim(-2, -4)]
    sizes = [part.size for part in spaces.parts]
    pieces = observations.unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
    return [piece.unflatten(-1, part.shape) for piece, part in zip(pieces, spaces.parts, strict=True)]


def _first_statistics(samples: Tensor, part: Part) -> tuple[Tensor, Tensor]:
    """The mean and the scale for samples `[N, ...]`."""
    if part.kind == "vector":
        return samples.mean(0), _inverse(samples.std(0))
    if part.kind == "image":  # scaled as a whole, and within a limit: in Pong nearly every pixel is constant
        return samples.mean(0), torch.tensor(1 / max(16, float(samples.var(0).mean().sqrt())))
    if part.symbols:
        return torch.tensor(0.0), torch.tensor(1.0)
    cells = samples.flatten(0, -2)  # a plane is scaled as a whole, so that a value means the same in every cell
    return cells.mean(0), _inverse(cells.std(0))


class Normaliser(nn.Module):
    """Centres and scales observations by statistics that are measured before training.

    Images lose their static background, vectors get about unit variance in each feature, and symbols stay as they are.
    With `running`, the statistics of vectors go on to cover all the observations of training.
    """

    scale: Tensor
    shift: Tensor
    moments: Tensor
    _in_vector: Tensor

    def __init__(self, spaces: Spaces, running: bool = False) -> None:
        super().__init__()
        self._spaces = spaces
        self.register_buffer("scale", torch.ones(spaces.shape))
        self.register_buffer("shift", torch.zeros(spaces.shape))
        self.register_buffer("_in_vector", torch.zeros(spaces.shape, dtype=torch.bool), persistent=False)
        for part, scale, in_vector in self._by_part(self.scale, self._in_vector):
            scale.fill_(1 / 255 if part.kind == "image" else 1)
            in_vector.fill_(part.kind == "vector")
        self.running = running and bool(self._in_vector.any())
        if self.running:
            self.register_buffer("moments", torch.zeros(3, *spaces.shape, dtype=torch.float64))

    def _by_part(self, *tensors: Tensor) -> Iterable[tuple[Any, ...]]:
        """Each part, with its view of each tensor."""
        spaces = self._spaces
        if not spaces.parts:
            return [(Part("", "image" if spaces.is_image else "vector", spaces.shape), *tensors)]
        return zip(spaces.parts, *(split_parts(tensor, spaces) for tensor in tensors), strict=True)

    def calibrate(self, samples: Tensor) -> None:
        for part, own, scale, shift in self._by_part(samples.float(), self.scale, self.shift):
            mean, new_scale = _first_statistics(own, part)
            scale.copy_(new_scale)
            shift.copy_(-mean * scale)
        if self.running:
            self.add(moments(samples))

    def add(self, sums: Tensor) -> None:
        if sums.isfinite().all():
            self.moments += sums.to(self.moments)
            mean, deviation = mean_and_deviation(self.moments)
            self.scale.copy_(_inverse(deviation).where(self._in_vector, self.scale))
            self.shift.copy_((-mean * self.scale).where(self._in_vector, self.shift))

    def forward(self, observations: Tensor) -> Tensor:
        normalised = torch.addcmul(self.shift, observations.float(), self.scale)
        if not self.running:
            return normalised
        # A feature that has hardly varied yet, such as a contact force, would otherwise swamp the rest.
        clipped = normalised.clamp(-MAX_NORMALISED, MAX_NORMALISED)
        return clipped.where(self._in_vector, normalised) if self._spaces.parts else clipped


class RewardNormaliser(nn.Module):
    """Divides rewards by the deviation of all the discounted returns so far."""

    scale: Tensor
    moments: Tensor

    def __init__(self, limit: float | None) -> None:
        super().__init__()
        self._limit = limit
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    def add(self, sums: Tensor) -> None:
        if sums.isfinite().all():
            self.moments += sums.to(self.moments)
            self.scale.copy_(_inverse(mean_and_deviation(self.moments)[1]))

    def forward(self, rollout: Rollout) -> Rollout:
        scaled = rollout.rewards * self.scale.to(rollout.rewards.device)
        return rollout.with_rewards(scaled.clamp(-self._limit, self._limit) if self._limit else scaled)


class DiscountedReturns:
    """Each environment's discounted sum of its episode's rewards so far, carried from one rollout to the next."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._latest = torch.zeros(())

    def moments(self, rollout: Rollout) -> Tensor:
        returns = [self._latest]
        for rewards, continues in zip(rollout.rewards, ~rollout.starts[:-1], strict=True):
            returns.append(self._gamma * returns[-1] * continues + rewards)
        self._latest = returns[-1].nan_to_num(0, 0, 0)
        return moments(torch.cat(returns[1:]))


class RunningStatistics:
    """Keeps an agent's running normalisers up to date. It does nothing for an agent that has none.

    One instance may `measure` only rollouts that follow each other. A measurement is one float64 vector.
    """

    def __init__(self, agent: nn.Module, settings: AgentSettings) -> None:
        self._observations = [m for m in agent.modules() if isinstance(m, Normaliser) and m.running]
        self._rewards = [m for m in agent.modules() if isinstance(m, RewardNormaliser)]
        own_gamma = settings.ppo.scale_gamma if "agent.ppo" in settings.algorithm.reads else None
        self._returns = DiscountedReturns(settings.gamma if own_gamma is None else own_gamma)
        self._first_observed = 3 if self._rewards else 0
        self.size = self._first_observed + (self._observations[0].moments.numel() if self._observations else 0)

    def measure(self, rollout: Rollout) -> Tensor:
        parts = [self._returns.moments(rollout)] if self._rewards else []
        if self._observations:
            parts.append(moments(rollout.observations[:-1].flatten(0, 1)).flatten())
        return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)

    def add_rewards(self, measurement: Tensor) -> None:
        for normaliser in self._rewards:
            normaliser.add(measurement[: self._first_observed])

    def add_observations(self, measurement: Tensor) -> None:
        for normaliser in self._observations:
            normaliser.add(measurement[self._first_observed :].view_as(normaliser.moments))

    def add(self, measurement: Tensor) -> None:
        self.add_rewards(measurement)
        self.add_observations(measurement)
