"""Action distributions: what the first columns of `Agent.act`'s outputs mean for each kind of action."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.envs.base import Array, Spaces

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Distribution:
    """Its methods take parameters `[..., size]` and actions `[..., *spaces.action_shape]`."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces, self.size = spaces, spaces.actions

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        """In numpy, which is faster than torch for the few actions of one step."""
        raise NotImplementedError

    def mode(self, parameters: Tensor) -> Tensor:
        """The greedy action."""
        raise NotImplementedError

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Both are `[...]`, summed over the parts of an action."""
        raise NotImplementedError

    def log_probability(self, parameters: Tensor, actions: Tensor) -> Tensor:
        return self.log_probability_and_entropy(parameters, actions)[0]

    def as_input(self, actions: Tensor) -> Tensor:
        """Actions as `[..., spaces.actions]`, for a network to read."""
        return actions

    def prediction_loss(self, guesses: Tensor, actions: Tensor) -> Tensor:
        """How badly `guesses` `[..., spaces.actions]` predict the actions, as `[...]`."""
        return -self.log_probability(guesses, actions)

    @property
    def max_entropy(self) -> float | None:
        """None where the entropy has no bound."""
        return None


class Categorical(Distribution):
    """Discrete actions: a logit for each."""

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        # Gumbel-max sampling: cheaper than softmax and multinomial, and NaN logits do not raise.
        return (parameters + random.gumbel(size=parameters.shape)).argmax(-1)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters.argmax(-1)

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_policy = parameters.log_softmax(-1)
        return log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1), -(log_policy.exp() * log_policy).sum(-1)

    def as_input(self, actions: Tensor) -> Tensor:
        return functional.one_hot(actions, self.size)

    @property
    def max_entropy(self) -> float:
        return math.log(self.size)


class MultiCategorical(Distribution):
    """MultiDiscrete actions: the logits of each independent choice, side by side."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self._choices, self._firsts = list(spaces.choices), np.cumsum([0, *spaces.choices[:-1]]).tolist()

    def _columns(self, actions: Tensor) -> Tensor:
        return actions + actions.new_tensor(self._firsts)

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        noisy = parameters + random.gumbel(size=parameters.shape)
        return np.stack([part.argmax(-1) for part in np.split(noisy, self._firsts[1:], -1)], -1)

    def mode(self, parameters: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in parameters.split(self._choices, -1)], -1)

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_policy = torch.cat([part.log_softmax(-1) for part in parameters.split(self._choices, -1)], -1)
        return log_policy.gather(-1, self._columns(actions)).sum(-1), -(log_policy.exp() * log_policy).sum(-1)

    def as_input(self, actions: Tensor) -> Tensor:
        return actions.new_zeros(*actions.shape[:-1], self.size).scatter_(-1, self._columns(actions), 1)

    @property
    def max_entropy(self) -> float:
        return sum(map(math.log, self._choices))


class Bernoulli(Distribution):
    """MultiBinary actions: for each switch, the logit of its being on."""

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        return (parameters + random.logistic(size=parameters.shape) > 0).astype(np.int64)

    def mode(self, parameters: Tensor) -> Tensor:
        return (parameters > 0).long()

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_total = functional.softplus(parameters)
        return (actions * parameters - log_total).sum(-1), (log_total - parameters.sigmoid() * parameters).sum(-1)

    @property
    def max_entropy(self) -> float:
        return self.size * math.log(2)


class Gaussian(Distribution):
    """Box actions: the means, and then the logarithms of the standard deviations.

    A sample may lie outside the bounds. The environment clips it, and the agent learns from the unclipped one.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.size = 2 * spaces.actions

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        means, log_stds = parameters[..., : self.spaces.actions], parameters[..., self.spaces.actions :]
        return means + np.exp(log_stds) * random.standard_normal(means.shape, np.float32)

    def mode(self, parameters: Tensor) -> Tensor:
        return parameters[..., : self.spaces.actions]

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        means, log_stds = parameters.chunk(2, -1)
        log_total = log_stds.sum(-1) + _LOG_SQRT_2PI * self.spaces.actions
        squares = ((actions - means) / log_stds.exp()).square().sum(-1)
        return -0.5 * squares - log_total, log_total + 0.5 * self.spaces.actions

    def as_input(self, actions: Tensor) -> Tensor:
        """Clipped, since that is the action that had an effect."""
        return actions.clamp(-1, 1)

    def prediction_loss(self, guesses: Tensor, actions: Tensor) -> Tensor:
        return 0.5 * (guesses - self.as_input(actions)).square().sum(-1)


class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian sample, as in SAC (Haarnoja et al. 2018, arXiv 1801.01290, appendix C)."""

    def sample(self, parameters: Array, random: np.random.Generator) -> Array:
        return np.tanh(super().sample(parameters, random))

    def mode(self, parameters: Tensor) -> Tensor:
        return super().mode(parameters).tanh()

    def _squashed_log_probability(self, parameters: Tensor, raw: Tensor) -> Tensor:
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))  # log(1 - tanh(raw)^2), without overflow
        return super().log_probability_and_entropy(parameters, raw)[0] - log_slope.sum(-1)

    def rsample(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, both differentiable in the parameters."""
        means, log_stds = parameters.chunk(2, -1)
        raw = means + log_stds.exp() * torch.randn_like(means)
        return raw.tanh(), self._squashed_log_probability(parameters, raw)

    def log_probability_and_entropy(self, parameters: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The entropy has no closed form, so it is estimated from one new sample."""
        raw = actions.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return self._squashed_log_probability(parameters, raw), -self.rsample(parameters)[1]


_DISTRIBUTIONS = {
    "discrete": Categorical,
    "multi_discrete": MultiCategorical,
    "multi_binary": Bernoulli,
    "box": Gaussian,
}


def make_distribution(spaces: Spaces) -> Distribution:
    return _DISTRIBUTIONS[spaces.action_kind](spaces)


class ActionNoise(nn.Module):
    """Turns a policy layer's `[..., spaces.actions]` into the parameters of the default distribution.

    For Box actions it appends learned log standard deviations, which do not depend on the observation. Logits pass
    through unchanged.
    """

    def __init__(self, spaces: Spaces, initial_std: float) -> None:
        super().__init__()
        log_std = torch.full((spaces.actions,), math.log(initial_std))
        self.log_std = nn.Parameter(log_std) if spaces.action_kind == "box" else None

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs if self.log_std is None else torch.cat([outputs, self.log_std.expand_as(outputs)], -1)
