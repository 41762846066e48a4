"""Running normalisation: one set of statistics for all workers, saved with the weights, and frozen in evaluation."""

import shutil
import sys

import pytest
import torch
from cued import CENTRE, PRIZE, SPREAD
from harness import LEAN, TESTS
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rlaunch.algos.make import make_agent
from rlaunch.algos.normalisation import RunningStatistics
from rlaunch.algos.rollout import Rollout
from rlaunch.algos.settings import AgentSettings
from rlaunch.envs.base import Spaces
from rlaunch.play.policy import PlayOptions, Trained
from rlaunch.train import checkpoint
from rlaunch.train.leader import CALIBRATION_STEPS

RUNNING = AgentSettings("ppo", normalise="running", normalise_rewards=True, gamma=0.5)


def rollout_of(observations, rewards, starts):
    never = torch.zeros_like(starts[1:])
    return Rollout(observations, starts, never.long(), rewards, never, ())


@given(seed=st.integers(0, 10_000), workers=st.integers(1, 4))
def test_the_workers_measurements_add_up_to_the_statistics_of_all_their_observations(seed, workers):
    torch.manual_seed(seed)
    agent = make_agent(Spaces((2,), 2), RUNNING)
    seen = 1000 + torch.randn(workers, 9, 3, 2) + torch.arange(workers).view(-1, 1, 1, 1)
    for own in seen:
        rollout = rollout_of(own, torch.zeros(8, 3), torch.zeros(9, 3).bool())
        RunningStatistics(agent, RUNNING).add(RunningStatistics(agent, RUNNING).measure(rollout))
    normalised = agent.encoder.normaliser(seen[:, :-1].reshape(-1, 2))
    assert_close(
        (normalised.mean(0), normalised.std(0, correction=0)), (torch.zeros(2), torch.ones(2)), atol=1e-3, rtol=0
    )


def test_rewards_are_divided_by_the_deviation_of_returns_that_cross_rollouts_but_not_episodes():
    agent = make_agent(Spaces((1,), 2), RUNNING)
    statistics = RunningStatistics(agent, RUNNING)
    for rewards, starts in (([4.0, 2], [True, False, False]), ([6.0, 0], [False, True, False])):
        rollout = rollout_of(torch.zeros(3, 1, 1), torch.tensor(rewards)[:, None], torch.tensor(starts)[:, None])
        statistics.add(statistics.measure(rollout))
    # The returns are 4, 2 + 4/2, 6 + 4/2 and 0, whose variance is 8.
    assert_close(agent.reward_normaliser(rollout).rewards, rollout.rewards / 8**0.5)
    statistics.add(statistics.measure(rollout_of(rollout.observations / 0, rollout.rewards / 0, rollout.starts)))
    assert all(buffer.isfinite().all() for buffer in agent.buffers())


@pytest.mark.parametrize("name", ["ppo", "a3c", "vtrace"])
def test_each_loop_counts_every_workers_steps_and_evaluation_changes_nothing(cli, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path])  # `Trained` adds the run's folder
    shutil.copy(TESTS / "cued.py", cli.folder)
    settings = (f"agent.name={name}", "agent.rollout=4", "agent.gamma=0.5", "agent.normalise_rewards=true")
    own = "agent.ppo={epochs: 1, minibatches: 1}" if name == "ppo" else "agent.memory=16"
    changes = [f"--set={s}" for s in (*settings, own, "optimizer.learning_rate=0.01", "optimizer.anneal=true")]
    cli.run(
        "up", "mujoco-ppo", "-e", "cued:Cued", "-w", 2, "--steps", 16_000, *changes, *LEAN, "--mode=child", "--name=run"
    )
    saved = checkpoint.load_latest(cli.dir(), print)
    weights = saved.weights
    counted = weights["reward_normaliser.moments"][0].item()
    assert 0.9 * saved.tally.step < counted <= saved.tally.step
    assert weights["encoder.normaliser.moments"][0].item() == counted + CALIBRATION_STEPS
    scale, shift = (weights[f"encoder.normaliser.{part}"].item() for part in ("scale", "shift"))
    assert (-shift / scale, 1 / scale) == pytest.approx((CENTRE, SPREAD), abs=0.03)

    player, scores = Trained(cli.dir(), PlayOptions(greedy=True, trust=True)).player(range(8)), []
    with torch.no_grad():
        for _ in range(20):
            scores += [episode.score for episode in player.step(player.choose()).episodes]
    assert sum(scores) / len(scores) > 0.7 * PRIZE
    assert_close(player.agent.state_dict(), weights, rtol=0, atol=0)
