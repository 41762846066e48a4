"""Action distributions, against torch's own, and every agent's use of them."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as reference
from torch.testing import assert_close

from rlaunch.algos.distributions import SquashedGaussian, make_distribution
from rlaunch.envs.base import Spaces

DISCRETE, BOX = Spaces((1,), 3), Spaces((1,), 2, "box")
MULTI_DISCRETE, MULTI_BINARY = Spaces((1,), 5, "multi_discrete", (2, 3)), Spaces((1,), 2, "multi_binary")
every_kind = pytest.mark.parametrize(
    "spaces", [DISCRETE, BOX, MULTI_DISCRETE, MULTI_BINARY], ids=lambda s: s.action_kind
)


def factors(spaces, parameters):
    """torch's distribution of each number of an action."""
    if spaces.action_kind == "box":
        return [reference.Normal(parameters[..., i], parameters[..., 2 + i].exp()) for i in range(2)]
    if spaces.action_kind == "multi_binary":
        return [reference.Bernoulli(logits=logits) for logits in parameters.unbind(-1)]
    return [reference.Categorical(logits=logits) for logits in parameters.split(spaces.choices or 3, -1)]


@every_kind
def test_probabilities_entropies_and_modes_are_torchs(spaces):
    torch.manual_seed(0)
    distribution = make_distribution(spaces)
    parameters = torch.randn(4, 5, distribution.size)
    actions = torch.from_numpy(spaces.random_actions(np.random.default_rng(0), 20)).unflatten(0, (4, 5))
    theirs, numbers = factors(spaces, parameters), actions.view(4, 5, -1).float().unbind(-1)
    log_probability, entropy = distribution.log_probability_and_entropy(parameters, actions)
    assert_close(log_probability, sum(f.log_prob(number) for f, number in zip(theirs, numbers, strict=True)))
    assert_close(entropy, sum(factor.entropy() for factor in theirs))
    assert_close(
        distribution.mode(parameters).view(4, 5, -1).float(), torch.stack([f.mode for f in theirs], -1).float()
    )
    if spaces is not BOX:
        uniform = distribution.log_probability_and_entropy(0 * parameters, actions)[1]
        assert uniform[0, 0].item() == pytest.approx(distribution.max_entropy)


@every_kind
def test_samples_have_the_stated_distribution(spaces):
    distribution = make_distribution(spaces)
    parameters = torch.tensor([0.5, -1, 0.3, -0.7, 1])[: distribution.size].expand(40_000, -1)
    actions = torch.from_numpy(distribution.sample(parameters.numpy(), np.random.default_rng(0)))
    assert actions.shape[1:] == spaces.action_shape
    for factor, numbers in zip(factors(spaces, parameters[0]), actions.view(40_000, -1).T, strict=True):
        if spaces is BOX:
            assert_close((numbers.mean(), numbers.std()), (factor.mean, factor.stddev), atol=0.03, rtol=0)
        else:
            shares = numbers.bincount() / len(numbers)
            assert_close(shares, factor.log_prob(factor.enumerate_support()).exp(), atol=0.01, rtol=0)


def test_a_squashed_gaussian_is_torchs_and_stays_finite_at_the_bounds():
    torch.manual_seed(0)
    distribution, parameters = SquashedGaussian(BOX), 0.5 * torch.randn(6, 4)
    normal = reference.Normal(parameters[:, :2], parameters[:, 2:].exp())
    theirs = reference.TransformedDistribution(normal, [reference.TanhTransform()])
    actions, log_probability = distribution.rsample(parameters)
    assert_close(log_probability, theirs.log_prob(actions).sum(-1), atol=1e-2, rtol=0)
    assert_close(distribution.log_probability(parameters, actions), log_probability, atol=1e-2, rtol=0)
    assert math.isfinite(distribution.log_probability(parameters, torch.ones(6, 2)).sum())
