"""The mathematics of learning as pure functions of time-major tensors."""

import torch
from torch import Tensor

from rlaunch.algos.distributions import Distribution

RESCALE_SLOPE = 1e-3


def _errors(rewards: Tensor, values: Tensor, discounts: Tensor, truncated: Tensor) -> Tensor:
    return (rewards + discounts * values[1:] - values[:-1]) * ~truncated


def _accumulate(terms: Tensor, traces: Tensor) -> Tensor:
    """x_t + trace_t (x_{t+1} + trace_{t+1} (...)), in place."""
    rows, factors = terms.unbind(), traces.unbind()
    for t in reversed(range(len(rows) - 1)):
        rows[t].addcmul_(factors[t], rows[t + 1])
    return terms


@torch.no_grad()
def advantages(
    rewards: Tensor, values: Tensor, ended: Tensor, truncated: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantages (Schulman et al. 2016): A_t = d_t + gamma lambda A_{t+1}.

    d_t = r_t + gamma V_{t+1} - V_t, and nothing is carried over the end of an episode. Pass the rewards
    and `truncated` of `Rollout.bootstrapped`. A step that is still marked as truncated has no next value, so its
    advantage is 0 and the steps before it bootstrap from its value.
    `values` is [T+1, B]; the other tensors and the result are [T, B].
    """
    discounts = gamma * ~ended
    return _accumulate(_errors(rewards, values, discounts, truncated), discounts * gae_lambda)


@torch.no_grad()
def vtrace(
    rewards: Tensor,
    values: Tensor,
    discounts: Tensor,
    truncated: Tensor,
    rho: Tensor | float,
    c: Tensor,
    trace_lambda: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018, equation 1): v_t - V_t = rho_t d_t + gamma lambda c_t (v_{t+1} - V_{t+1}).

    Returns that, and the advantage d_t + gamma lambda (v_{t+1} - V_{t+1}), which the policy weights by rho_t. `rho` and
    `c` are the clipped importance ratios, and `discounts` are 0 where an episode ends. Shapes are as for `advantages`.
    """
    errors, traces = _errors(rewards, values, discounts, truncated), discounts * trace_lambda
    corrections = _accumulate(rho * errors, traces * c)
    errors[:-1] += traces[:-1] * corrections[1:]
    return corrections, errors


@torch.no_grad()
def n_step_returns(rewards: Tensor, values: Tensor, discounts: Tensor, truncated: Tensor, n: int) -> Tensor:
    """r_t + gamma r_{t+1} + ... + gamma^n V_{t+n}, with fewer rewards where the rollout or a time limit ends.

    Shapes are as for `advantages`. A truncated step's return is its own value.
    """
    returns = values.clone()
    for _ in range(min(n, len(rewards))):
        returns[:-1] = torch.where(truncated, values[:-1], rewards + discounts * returns[1:])
    return returns[:-1]


def rescale(values: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x (Pohlen et al. 2018)."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + RESCALE_SLOPE * values


def unscale(rescaled: Tensor) -> Tensor:
    """The inverse of h, in a form that subtracts no nearly equal numbers."""
    shifted = rescaled.abs() + 1 + RESCALE_SLOPE
    root = 2 * shifted / (1 + (1 + 4 * RESCALE_SLOPE * shifted).sqrt())
    return rescaled.sign() * (root.square() - 1)


def pick(scores: Tensor, actions: Tensor) -> Tensor:
    """Each action's entry of `[..., actions]`."""
    return scores.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def entropy(log_policy: Tensor) -> Tensor:
    return -(log_policy.exp() * log_policy).sum(-1).mean()


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's -min(ratio A, clip(ratio, 1 - e, 1 + e) A) (Schulman et al. 2017, equation 7)."""
    # Where the clipped term is the smaller, it has no gradient. Saying so halves the calls of the backward pass.
    free, clipped = ratio * advantage, ratio.detach().clamp(1 - clip, 1 + clip) * advantage
    return -torch.where(clipped < free, clipped, free).mean()


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """The mean squared error, with no gain from moving further than `clip` from the old value."""
    if clip is None:
        return (values - returns).square().mean()
    near = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (near - returns).square()).mean()


def standardised(advantage: Tensor) -> Tensor:
    """Zero mean and about unit variance. The floor keeps a rollout in which nothing happened small."""
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 0.01)


def critic_loss(values: Tensor, advantage: Tensor) -> Tensor:
    """Mean squared error from the return V_t + A_t. `values` is [T+1, B] and `advantage` [T, B]."""
    return (values[:-1].detach() + advantage - values[:-1]).square().mean()


def bootstrap_loss(rewards: Tensor, advantage: Tensor, starts: Tensor, decay: float) -> Tensor:
    """0, with the gradient that `critic_loss` would have through the final values in bootstrapped `rewards`.

    No step begins at a final observation, so its value has no target. Where such observations look like no others,
    as when they show the time, the critic would chase its own extrapolation without end. This is the residual gradient
    (Baird 1995) for those values alone. `decay` is gamma lambda.
    """
    if not rewards.requires_grad:
        return rewards.new_zeros(())
    reached = _accumulate(advantage.flip(0), (decay * ~starts[:-1]).flip(0)).flip(0)
    return 2 * (reached * (rewards - rewards.detach())).mean()


def policy_loss_and_entropy(
    logits: Tensor, actions: Tensor, advantage: Tensor, distribution: Distribution | None = None
) -> tuple[Tensor, Tensor]:
    """The means of -A_t log pi(a_t) and of the entropy. `logits` is [T, B, actions], and `advantage` [T, B].

    Actions other than Discrete ones need the agent's `action_distribution`, and its parameters as `logits`.
    """
    if distribution is None:
        log_policy = logits.log_softmax(-1)
        return -(pick(log_policy, actions) * advantage).mean(), entropy(log_policy)
    log_probabilities, entropies = distribution.log_probability_and_entropy(logits, actions)
    return -(log_probabilities * advantage).mean(), entropies.mean()
