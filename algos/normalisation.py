"""Normalisation of observations and rewards.

Running statistics are kept as moments: a count, a sum and a sum of squares. Moments add up, so each worker measures
its own rollouts, and the process that owns the weights adds them. The scales that follow are float32 buffers of the
agent, so they travel and are saved with its weights, and nothing changes them in evaluation.
"""

import torch
from torch import Tensor, nn

from rlaunch.algos.rollout import Rollout
from rlaunch.envs.base import Spaces

MAX_NORMALISED = 10
MIN_DEVIATION = 1e-6


def moments(samples: Tensor) -> Tensor:
    """`[3, ...]` from `[N, ...]`."""
    samples = samples.double()
    total = samples.sum(0)
    return torch.stack([torch.full_like(total, len(samples)), total, samples.square().sum(0)])


def _mean_and_deviation(sums: Tensor) -> tuple[Tensor, Tensor]:
    mean, square = sums[1:] / sums[0]
    return mean, (square - mean.square()).clamp(min=0).sqrt()


def _inverse(deviation: Tensor) -> Tensor:
    """What has not varied yet keeps its scale."""
    return torch.where(deviation > MIN_DEVIATION, 1 / deviation, 1.0)


class Normaliser(nn.Module):
    """Centres and scales observations by statistics that are measured before training.

    With `running`, a vector's statistics go on to cover all the observations of training. An image's do not.
    """

    scale: Tensor
    shift: Tensor
    moments: Tensor

    def __init__(self, spaces: Spaces, running: bool = False) -> None:
        super().__init__()
        self._is_image, self.running = spaces.is_image, running and not spaces.is_image
        self.register_buffer("scale", torch.full(spaces.shape, 1 / 255 if spaces.is_image else 1.0))
        self.register_buffer("shift", torch.zeros(spaces.shape))
        if self.running:
            self.register_buffer("moments", torch.zeros(3, *spaces.shape, dtype=torch.float64))

    def set_statistics(self, mean: Tensor, scale: Tensor) -> None:
        self.scale.copy_(scale)
        self.shift.copy_(-mean * self.scale)

    def calibrate(self, samples: Tensor) -> None:
        """Images lose their static background; vectors get about unit variance in each feature.

        An image is scaled as a whole, and within a limit: in Pong nearly every pixel is constant.
        """
        samples = samples.float()
        if self._is_image:
            self.set_statistics(samples.mean(0), torch.tensor(1 / max(16, float(samples.var(0).mean().sqrt()))))
        elif self.running:
            self.add(moments(samples))
        else:
            self.set_statistics(samples.mean(0), _inverse(samples.std(0)))

    def add(self, sums: Tensor) -> None:
        if sums.isfinite().all():
            self.moments += sums.to(self.moments)
            mean, deviation = _mean_and_deviation(self.moments)
            self.set_statistics(mean, _inverse(deviation))

    def forward(self, observations: Tensor) -> Tensor:
        normalised = torch.addcmul(self.shift, observations.float(), self.scale)
        # A feature that has hardly varied yet, such as a contact force, would otherwise swamp the rest.
        return normalised.clamp(-MAX_NORMALISED, MAX_NORMALISED) if self.running else normalised


class RewardNormaliser(nn.Module):
    """Divides rewards by the deviation of all the discounted returns so far."""

    scale: Tensor
    moments: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    def add(self, sums: Tensor) -> None:
        if sums.isfinite().all():
            self.moments += sums.to(self.moments)
            self.scale.copy_(_inverse(_mean_and_deviation(self.moments)[1]))

    def forward(self, rollout: Rollout) -> Rollout:
        scaled = rollout.rewards * self.scale.to(rollout.rewards.device)
        return rollout.with_rewards(scaled.clamp(-MAX_NORMALISED, MAX_NORMALISED))


class DiscountedReturns:
    """Each environment's discounted sum of its episode's rewards so far, carried from one rollout to the next."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._latest: Tensor | float = 0.0

    def moments(self, rollout: Rollout) -> Tensor:
        returns, latest = torch.empty_like(rollout.rewards), self._latest
        for t, rewards in enumerate(rollout.rewards):
            returns[t] = latest = self._gamma * latest * ~rollout.starts[t] + rewards
        self._latest = returns[-1].nan_to_num(0, 0, 0)
        return moments(returns.flatten())


class RunningStatistics:
    """Keeps an agent's running normalisers up to date. It does nothing for an agent that has none.

    One instance may `measure` only rollouts that follow each other. A measurement is one float64 vector.
    """

    def __init__(self, agent: nn.Module, gamma: float) -> None:
        self._observations = [m for m in agent.modules() if isinstance(m, Normaliser) and m.running]
        self._rewards = [m for m in agent.modules() if isinstance(m, RewardNormaliser)]
        self._returns = DiscountedReturns(gamma)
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
