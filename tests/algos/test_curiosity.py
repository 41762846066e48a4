import math

import numpy as np
import pytest
import torch
from harness import LEAN

from rlaunch.algos.curiosity import curiosity_of, whole_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings, Convolution, CuriositySettings
from rlaunch.envs.base import Spaces
from rlaunch.envs.tasks import SparseMaze

IMAGES, VECTORS = Spaces((13, 12, 2), 3), Spaces((4,), 3)
VARIANTS = ["action", "state", "stateAenc"]


def build(spaces=IMAGES, name="a3c", **curiosity):
    torch.manual_seed(0)
    settings = CuriositySettings(**{"variant": "action", "hidden": 8} | curiosity)
    layers = (Convolution(4, 3, 2, 1), Convolution(4, 3, pool=2))
    agent = make_agent(spaces, AgentSettings(name, layers, dense=(8,), memory=8, curiosity=settings))
    observations = torch.randint(256, (6, 2, *spaces.shape), dtype=torch.uint8)
    starts = torch.zeros(6, 2, dtype=torch.bool)
    starts[0], starts[3, 1] = True, True
    rewards = torch.tensor([[1.0, -1.0]] * 5)
    rollout = Rollout(
        observations, starts, torch.randint(3, (5, 2)), rewards, torch.zeros(5, 2).bool(), agent.initial_state(2)
    )
    return agent, curiosity_of(agent), rollout


def test_losses_and_bonus_agree_with_a_worked_example():
    _, curiosity, rollout = build(VECTORS, hidden=2)
    for parameter in curiosity.parameters():
        torch.nn.init.zeros_(parameter)
    curiosity.encoder.dense[0].bias.data = torch.tensor([3.0, 4.0])  # every feature vector, predicted as 0
    errors, loss, _ = curiosity(rollout)
    assert errors[:, 0].tolist() == [12.5] * 5 and errors[:, 1].tolist() == [12.5, 12.5, 0, 12.5, 12.5]
    assert loss.item() == pytest.approx(10 * 0.9 * (0.8 * math.log(3) + 0.2 * 12.5))
    np.testing.assert_allclose(curiosity.reward(rollout, errors)[0].rewards[0], [1.125, -0.875])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("spaces", [IMAGES, VECTORS])
def test_no_transition_crosses_the_end_of_an_episode(variant, spaces):
    _, curiosity, rollout = build(spaces, variant=variant)
    errors, loss, _ = curiosity(rollout)
    assert errors[2, 1] == 0 and (errors > 0).sum() == 9
    rollout.actions[2, 1] = (rollout.actions[2, 1] + 1) % 3
    assert curiosity(rollout)[1] == loss


@pytest.mark.parametrize(("option", "expected"), [("game_reward", [0, 0]), ("negative_reward", [1, 0])])
def test_game_rewards_can_be_left_out(option, expected):
    _, curiosity, rollout = build(**{option: False})
    assert curiosity.reward(rollout, torch.zeros(5, 2))[0].rewards[0].tolist() == expected
    assert rollout.rewards[0].tolist() == [1, -1]


@pytest.mark.parametrize("name", ["a3c", "feudal"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_wraps_an_agent_and_neither_loss_reaches_the_others_weights(name, variant):
    agent, curiosity, rollout = build(name=name, variant=variant)
    loss, scalars = whole_loss(agent, rollout)
    assert scalars["curiosity_bonus"] > 0 and "policy_loss" in scalars
    own = list(curiosity.parameters())
    alone = torch.autograd.grad(curiosity(rollout)[1], own)
    torch.testing.assert_close(torch.autograd.grad(loss, own), alone)
    assert all(gradient.any() for gradient in alone)


@pytest.mark.parametrize(("options", "noisy_steps"), [({}, 0), ({"television": True}, 3), ({"noise": True}, 5)])
def test_the_mazes_static_shows_where_it_should(options, noisy_steps):
    maze, (down, right) = SparseMaze(**options), (1, 3)
    maze.reset(seed=0)
    out_of_the_first_room = [right, right, down, right, right]
    shown = [maze.step(action)[0][:, 12:].any() for action in out_of_the_first_room]
    assert shown == [step < noisy_steps for step in range(5)]


def test_curiosity_solves_the_noisy_maze(cli):
    options = ("--seed", 0, "--set", "env.options.noise=true", "--mode", "child")
    assert cli.json("up", "maze-icm", *LEAN, *options)["mean_return"] >= 0.8
