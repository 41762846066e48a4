"""FeUdal's manager and worker each do their part, in four small rooms where no one direction finds the reward."""

import numpy as np
import pytest
import torch
from harness import LEAN

from rlaunch.play import goals
from rlaunch.play.policy import PlayOptions, Trained
from rlaunch.play.watch import moments

pytestmark = pytest.mark.xdist_group("feudal")

SIZE = 15
SMALL = (
    f"env.options={{size: {SIZE}, door: 3, limit: 80}}", "agent.rollout=40", "agent.feudal.horizon=5",
    "agent.feudal.random_goal_steps=8", "agent.feudal.random_goal_half_life=100",
)  # fmt: skip


@pytest.fixture(scope="module")
def trained(shared_cli):
    """Its worker is paid only for following goals, so whatever it scores is the manager's doing."""
    settings = (f"--set={setting}" for setting in (*SMALL, "target_return=0.9", "patience_steps=50000"))
    shared_cli.run("up", "rooms-feudal", *LEAN, "--seed=0", "--mode=child", "--name=run", "--steps=300k", *settings)
    return shared_cli


def test_the_manager_learns_goals_that_lead_to_the_reward(trained):
    result = trained.json("eval", "run", "--episodes", 40, "--goals", "shuffled")
    assert result["own_goals"]["mean_return"] >= 0.8  # with no manager's loss, or the opposite one, it is 0
    assert result["mean_return"] <= 0.4


def test_the_worker_learns_to_follow_its_goals(trained):
    assert trained.dir().progress.require().scalars["intrinsic_reward"] >= 0.3
    checks = {check["name"]: check["status"] for check in trained.json("doctor", "run")["checks"]}
    assert (checks["manager"], checks["goals"], checks["return"]) == ("ok", "ok", "ok")


@torch.inference_mode()
def test_watch_shows_that_the_goals_point_along_the_way(trained):
    options = PlayOptions(episodes=1)
    player, ahead = Trained(trained.dir(), options).player([0]), []

    def cell():
        return tuple(np.rint((player.env.observations[0] + 1) / 2 * (SIZE - 1)).astype(int))

    while len(ahead) < 200:
        choice = player.choose()
        cosines = goals.goal_cosines(player.agent, player.env, choice.state)
        assert abs(cosines[cell()]) < 0.01 and not cosines[0].any()
        if not player.step(choice).episodes:
            ahead.append(cosines[cell()])
    assert np.mean(ahead) > 0.3

    first = next(moments(trained.dir(), options))
    red, green, blue = first.picture.transpose(2, 0, 1)
    yellows = red[(red > green) & (green > blue)]
    assert "where the goal points" in first.caption and yellows.max() > 150 and len(set(yellows)) > 10
