"""Actor-critic mathematics as pure functions of time-major tensors."""

import torch
from torch import Tensor


@torch.no_grad()
def advantages(
    rewards: Tensor, values: Tensor, ended: Tensor, truncated: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Generalised advantages (Schulman et al. 2016): A_t = d_t + gamma lambda A_{t+1}.

    d_t = r_t + gamma V_{t+1} - V_t, and nothing is carried over the end of an episode. A truncated
    step has no next value, so its advantage is 0 and the steps before it bootstrap from its value.
    `values` is [T+1, B]; the other tensors and the result are [T, B].
    """
    discounts = gamma * ~ended
    result = (rewards + discounts * values[1:] - values[:-1]) * ~truncated
    rows, traces = result.unbind(), (discounts * gae_lambda).unbind()
    for t in reversed(range(len(rows) - 1)):
        rows[t].addcmul_(traces[t], rows[t + 1])
    return result


def standardised(advantage: Tensor) -> Tensor:
    """Zero mean and about unit variance. The floor keeps a rollout in which nothing happened small."""
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 0.01)


def critic_loss(values: Tensor, advantage: Tensor) -> Tensor:
    """Mean squared error from the return V_t + A_t. `values` is [T+1, B] and `advantage` [T, B]."""
    return (values[:-1].detach() + advantage - values[:-1]).square().mean()


def policy_loss_and_entropy(logits: Tensor, actions: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
    """The means of -A_t log pi(a_t) and of the entropy. `logits` is [T, B, actions]; the rest [T, B]."""
    log_policy = logits.log_softmax(-1)
    taken = log_policy.gather(-1, actions.unsqueeze(-1)).squeeze(-1)
    return -(taken * advantage).mean(), -(log_policy.exp() * log_policy).sum(-1).mean()
