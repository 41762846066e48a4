"""Every agent learns every kind of action, in one seeded process."""

from statistics import fmean

import pytest
import torch
from cued import PRIZE
from in_process import new_run, profile_with

from rlaunch.algos.agent import SynchronousAgent
from rlaunch.algos.curiosity import whole_loss, whole_sample_loss
from rlaunch.algos.make import make_agent
from rlaunch.algos.settings import AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Spaces
from rlaunch.envs.make import make_env
from rlaunch.train.leader import calibrate
from rlaunch.train.player import Collector
from rlaunch.train.synchronous import prepare
from rlaunch.train.weights import Updater

BAR = 0.6  # of the prize
KINDS = ["box", "multi_discrete", "multi_binary"]
SETTINGS = (
    "env.id=cued:Cued", "env.batch=16", "agent.rollout=4", "agent.dense=[16]", "agent.memory=16", "agent.gamma=0.5",
    "agent.normalise=running", "agent.normalise_rewards=true", "agent.clip_rewards=false", "agent.reward_scale=1",
    "agent.value_weight=0.25", "agent.entropy_weight=0", "target_return=null",
    "agent.feudal={goal_size: 4, horizon: 2, embedding: 4, manager_rate: 0.1}",
    "agent.ppo.minibatches=1",
    "agent.curiosity.hidden=8", "optimizer.name=adam", "optimizer.learning_rate=0.01", "clip_every_seconds=null",
)  # fmt: skip


def loss_of(agent, rollout, statistics):
    if not isinstance(agent, SynchronousAgent):
        statistics.add(statistics.measure(rollout))
        return whole_loss(agent, rollout)[0]
    prepared = prepare(agent, rollout, statistics, lambda total: total)
    statistics.add_observations(prepared.measurement)
    steps = torch.ones_like(rollout.rewards).nonzero(as_tuple=True)
    return whole_sample_loss(agent, prepared.batch, prepared.rollout, *steps)[0]


def score_reached(folder, *settings):
    """Of the last 400 episodes, once it passes the bar or after 80 updates."""
    profile = profile_with("cartpole-a3c", *SETTINGS, *settings)
    collector = Collector(new_run(folder), profile, 0, "cpu")
    agent, statistics, scores = collector.agent, collector.statistics, []
    if profile.agent.normalise:
        calibrate(agent, make_env(profile.training_env, [0]), 0)
    updater = Updater(agent, profile.optimizer)
    for _ in range(80):
        buffer = collector.new_buffer()
        scores += [episode.score for episode in collector.play(buffer, buffer.steps_left, 0)]
        if len(scores) >= 400 and fmean(scores[-400:]) / PRIZE > BAR:
            break
        rollout = buffer.rollout("cpu")
        updater.weights.gradient.zero_()
        loss_of(agent, rollout, statistics).backward()
        updater.apply(updater.weights.gradient, 0)
    return fmean(scores[-400:]) / PRIZE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "curiosity"),
    [("ppo", "none"), ("a3c", "none"), ("feudal", "none"), ("vtrace", "none"), ("ppo", "action"), ("a3c", "action")],
)
def test_an_agent_learns_from_the_steps_that_a_time_limit_cuts_off(tmp_path, name, curiosity, kind):
    agent = (f"agent.name={name}", f"agent.curiosity.variant={curiosity}")
    assert score_reached(tmp_path, *agent, f"env.options={{kind: {kind}}}") > BAR


@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_that_is_blind_to_the_cue_falls_short(tmp_path, kind):
    assert score_reached(tmp_path, "agent.name=ppo", "agent.normalise=false", f"env.options={{kind: {kind}}}") < BAR


@pytest.mark.parametrize(("kind", "name"), [("box", "Box"), ("multi_binary", "MultiBinary")])
def test_r2d2_refuses_all_but_discrete_actions(kind, name):
    with pytest.raises(UserError, match=f"needs Discrete actions.* has {name} actions.*pendulum-ppo"):
        make_agent(Spaces((1,), 2, kind), AgentSettings("r2d2"))
