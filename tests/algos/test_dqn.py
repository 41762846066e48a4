"""DQN's targets, its histograms and its exploration, against worked examples."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.algos.dqn import Histogram
from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, DqnSettings
from rlaunch.envs.base import Spaces
from rlaunch.train.central import Inference
from rlaunch.train.transport import Observed


def dqn(online, target, **own):
    """Its two networks give these values of two actions, whatever they see."""
    agent = make_agent(Spaces((1,), 2), AgentSettings("dqn", gamma=0.5, dqn=DqnSettings(**own)))
    for network, values in ((agent.online, online), (agent.target, target)):
        network.forward = lambda seen, q=values: torch.tensor(q).float().expand(*seen.shape[:2], 2)[..., None]
    return agent


@pytest.mark.parametrize(
    ("own", "ends", "targets"),
    [
        ({}, False, (2.5, 3)),  # 1 + 3 / 2, and 1 + 4 / 2
        ({"trace_lambda": 0.5}, False, (2.75, 3)),  # the first looks ahead to (4 + 3) / 2
        ({"gap_weight": 0.25}, False, (2.5, 4)),  # the second action's gap is 4 - 8
        ({"trace_lambda": 0.5}, True, (1, 3)),
    ],
)
def test_targets_agree_with_worked_examples(own, ends, targets):
    agent = dqn(online=[1, 0], target=[4, 8], **own)  # so each state is worth 4
    starts, actions = torch.tensor([[True], [ends], [False]]), torch.tensor([[0], [1]])
    rollout = Rollout(torch.zeros(3, 1, 1), starts, actions, torch.ones(2, 1), torch.zeros(2, 1).bool(), ())
    assert agent.loss(rollout)[0].item() == pytest.approx(((targets[0] - 1) ** 2 + targets[1] ** 2) / 2)


@given(st.lists(st.floats(-8, 8), min_size=1, max_size=4))
def test_the_histogram_that_fits_some_targets_best_has_their_mean(targets):
    histogram, logits = Histogram(51), torch.zeros(51, requires_grad=True)
    histogram.loss(logits, torch.tensor(targets)).mean().backward()
    best = 1 / 51 - logits.grad  # the gradient of a cross-entropy is the difference of the two distributions
    assert histogram.mean(best.clamp(min=1e-12).log()).item() == pytest.approx(np.mean(targets), abs=1e-3)


def test_a_target_beyond_the_histogram_counts_as_its_edge():
    losses = Histogram(51).loss(torch.linspace(0, 1, 51), torch.tensor([10, 1e6, -10, -1e6]))
    assert losses[0] == losses[1] < losses[2] == losses[3]


@pytest.mark.parametrize(("step", "explored"), [(0, 0.8), (100, 0.4), (700, 0.1)])
def test_the_target_network_acts_and_exploration_fades_where_it_is_not_evaluation(step, explored):
    exploration = {"epsilon": 0.8, "epsilon_spread": 0, "half_epsilon_step": 100, "evaluation_epsilon": 0.3}
    inference = Inference(dqn([1, 0], [0, 1], evaluation_envs=4000, **exploration), 8000, 0, seed=0)
    inference.accept(b"", Observed(0, 0, 0, [], [], [], []), np.zeros(8000, np.float32).data)
    random_share = 2 * (1 - np.reshape(inference.answer(step)[0][1].actions, (2, -1)).mean(1))
    assert random_share == pytest.approx([0.3, explored], abs=0.04)
