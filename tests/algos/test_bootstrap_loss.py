"""The value of a final observation has no target of its own, and must not run away."""

import pytest
import torch
from torch.testing import assert_close

from rlaunch.algos import losses
from rlaunch.algos.make import make_agent
from rlaunch.algos.settings import FeudalSettings
from rlaunch.api import AgentSettings, Rollout, Spaces


def test_its_gradient_is_that_of_the_squared_advantages():
    # Episodes end after steps 0 and 2, and step 2 is cut off. With gamma lambda = 0.5, the final value v gives
    # A_1 = 2 + 0.5 v and A_2 = 3 + v, so at v = 0 the mean of four squares has the slope (2 + 6) / 4.
    value = torch.zeros((), requires_grad=True)
    rewards = torch.tensor([[0.0, 0, 1, 0]]).T * value
    advantage, starts = torch.tensor([[7.0, 2, 3, 9]]).T, torch.tensor([[1, 1, 0, 1, 0]]).T.bool()
    loss = losses.bootstrap_loss(rewards, advantage, starts, 0.5)
    loss.backward()
    assert loss == 0 and value.grad == 2


@pytest.mark.parametrize("name", ["a3c", "vtrace", "feudal"])
def test_raising_every_value_gains_nothing_where_a_time_limit_ends_every_episode(name):
    torch.manual_seed(0)
    undiscounted = {"gamma": 1, "gae_lambda": 1, "feudal": FeudalSettings(manager_gamma=1, intrinsic_gamma=1)}
    agent = make_agent(Spaces((4,), 2), AgentSettings(name, dense=(8,), memory=8, **undiscounted))
    seen, starts = torch.eye(4)[[0, 1, 2, 0], None], torch.tensor([[1, 0, 0, 1]]).T.bool()
    steps = (torch.ones(3, 1).long(), torch.ones(3, 1), starts[1:])
    acted = torch.tensor([0.0, -9]).expand(3, 1, 2)  # so that V-trace clips every ratio to 1
    rollout = Rollout(seen, starts, *steps, agent.initial_state(1), acted, final_observations=torch.eye(4)[3:])
    loss, terms = agent.loss(rollout)
    loss.backward()
    biases = torch.cat([p.grad for key, p in agent.named_parameters() if "critic" in key and key.endswith("bias")])
    assert terms["value_loss"] > 1
    assert_close(biases, torch.zeros_like(biases), atol=1e-5, rtol=0)
