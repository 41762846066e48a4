"""A step that a time limit cuts off keeps its reward, and bootstraps from its own final observation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from rlaunch.algos import losses
from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout, side_by_side
from rlaunch.algos.settings import AgentSettings, FeudalSettings, R2d2Settings
from rlaunch.envs.base import Spaces

SETTINGS = {
    "dense": (), "memory": 1, "gamma": 0.5, "gae_lambda": 1, "normalise_rewards": False,
    "r2d2": R2d2Settings(burn_in=0, n_step=2, head=4), "feudal": FeudalSettings(goal_size=3, horizon=2, embedding=2),
}  # fmt: skip


def column(*values):
    return torch.tensor(values)[:, None]


def worked(agent):
    """Each observation is its own value. Step 1 earns 3 and is cut off at 10; the next episode begins at 100.

    With gamma 1/2, the returns are 1 + (3 + 10/2)/2 = 5, then 3 + 10/2 = 8, and then 0 + 6/2 = 3.
    """
    observations, starts = column(2.0, 4, 100, 6)[..., None], column(True, False, True, False)
    steps = (column(0, 0, 0), column(1.0, 3, 0), column(False, True, False))
    outputs = torch.cat([torch.zeros(3, 1, 2), observations[:-1]], -1)
    return Rollout(observations, starts, *steps, agent.initial_state(1), outputs, final_observations=column(10.0))


RETURNS, VALUES = column(5.0, 8, 3), column(2.0, 4, 100)


class NoMemory(nn.Module):
    def forward(self, inputs, starts, hidden, cell):
        return inputs, hidden, cell


@torch.no_grad()
def agent_of(name):
    agent = make_agent(Spaces((1,), 2), AgentSettings(name, **SETTINGS | {"memory": None if name == "ppo" else 1}))
    if hasattr(agent, "critic"):
        agent.critic.weight.fill_(1)
        agent.policy.weight.zero_()
    return agent


def test_ppo():
    agent = agent_of("ppo")
    assert_close(agent.prepare(worked(agent), lambda total: total)[0].returns, RETURNS)


@pytest.mark.parametrize("name", ["a3c", "vtrace"])
def test_a3c_and_vtrace(name):
    rollout = worked(agent := agent_of(name))
    agent.memory = NoMemory()
    scalars = agent.loss(rollout)[1]
    assert_close(scalars["value_loss"], (RETURNS - VALUES).square().mean())
    assert scalars["policy_loss"].item() == pytest.approx(np.log(2) * (3 + 4 - 97) / 3)


@torch.no_grad()
def test_feudals_worker():
    rollout = worked(agent := agent_of("feudal"))
    agent.worker = NoMemory()
    agent.worker_critics.weight.fill_(1)
    assert_close(agent.loss(rollout)[1]["value_loss"], (RETURNS - VALUES).square().mean())


def test_r2d2():
    rollout = worked(agent := agent_of("r2d2"))
    for network in (agent.online, agent.target):
        network.forward = lambda seen, starts, before, *state: (losses.rescale(seen).expand(-1, -1, 2), *state)
    errors = losses.rescale(RETURNS) - losses.rescale(VALUES)
    assert_close(agent.loss(rollout)[1]["value_loss"], errors.square().mean())


def random_rollout(agent, length, width, cut_rate):
    truncated = torch.rand(length, width) < cut_rate
    starts = torch.cat([torch.zeros(1, width).bool(), truncated])
    steps = (torch.randint(2, (length, width)), torch.randn(length, width), truncated)
    finals = torch.randn(int(truncated.sum()), 1) if truncated.any() else None
    state, outputs = agent.initial_state(width), torch.randn(length, width, 2)
    return Rollout(torch.randn(length + 1, width, 1), starts, *steps, state, outputs, final_observations=finals)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("a3c", "vtrace", "feudal", "r2d2", "dqn")),
        ("feudal", {"feudal": FeudalSettings(goal_size=3, horizon=2, last_action=True)}),
    ],
)
def test_with_memory_a_cut_at_the_last_step_teaches_what_the_episode_going_on_would(name, changes):
    torch.manual_seed(0)
    agent = make_agent(Spaces((1,), 2), AgentSettings(name, **SETTINGS | {"memory": 5} | changes))
    going_on = random_rollout(agent, 6, 2, 0)
    observations, starts, truncated = (getattr(going_on, n).clone() for n in ("observations", "starts", "truncated"))
    observations[-1], starts[-1], truncated[-1] = 50, True, True
    cut = going_on._replace(
        observations=observations, starts=starts, truncated=truncated, final_observations=going_on.observations[-1]
    )
    theirs, ours = agent.loss(going_on)[1], agent.loss(cut)[1]
    compared = [term for term in theirs if term.endswith(("value_loss", "policy_loss"))]
    assert compared
    assert_close({term: ours[term] for term in compared}, {term: theirs[term] for term in compared})


@given(seed=st.integers(0, 10_000))
def test_each_of_many_final_observations_is_valued_with_its_own_episodes_memory(seed):
    torch.manual_seed(seed)
    agent = make_agent(Spaces((1,), 2), AgentSettings("a3c", **SETTINGS | {"memory": 3}))
    rollout = random_rollout(agent, 5, 3, 0.3)
    expected, following = rollout.rewards.clone(), rollout.next_observations()
    for t, slot in rollout.truncated.nonzero().tolist():
        seen = torch.cat([rollout.observations[: t + 1, slot], following[t, slot, None]])[:, None]
        starts = torch.cat([rollout.starts[: t + 1, slot], torch.tensor([False])])[:, None]
        expected[t, slot] += 0.5 * agent.critic(agent(seen, starts, agent.initial_state(1))[1][-1]).item()
    assert_close(agent._bootstrapped(rollout).rewards, expected)
    rejoined = side_by_side([rollout.columns(slice(0, 1)), rollout.columns(slice(1, 3))])
    assert_close(rejoined.next_observations(), following)
