"""Wrappers change what an agent learns from, but neither the reported return nor, in evaluation, themselves."""

import json
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from rlaunch.envs.make import make_env, make_plain_env
from rlaunch.envs.settings import EnvSettings


class Bonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 10


class Peak(gymnasium.ObservationWrapper):
    """Divides by the largest value so far."""

    peak = -math.inf

    def observation(self, observation):
        self.peak = max(self.peak, abs(observation).max())
        return observation / self.peak

    def state_dict(self):
        return {"peak": self.peak, "history": [np.array([self.peak], np.float32)]}

    def load_state_dict(self, state):
        self.peak = state["peak"]
        assert state["history"][0].dtype == np.float32


def as_cleanrl_makes_it():
    env = wrappers.RecordEpisodeStatistics(Bonus(gymnasium.make("CartPole-v1")))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    for thing in (Bonus, Peak, as_cleanrl_makes_it):
        monkeypatch.setattr(gymnasium, thing.__name__, thing, raising=False)


@pytest.mark.parametrize(
    ("settings", "each_step"),
    [
        (EnvSettings("CartPole-v1", wrappers=("gymnasium.wrappers:NormalizeReward",)), 1),
        (EnvSettings("CartPole-v1", wrappers=("gymnasium:Bonus",)), 1),
        (EnvSettings("CartPole-v1", wrappers=("gymnasium:Bonus",), returns="wrapped"), 11),
        (EnvSettings("gymnasium:as_cleanrl_makes_it"), 11),
    ],
    ids=["normalised", "shaped", "shaped on request", "inside a factory"],
)
def test_returns_are_the_tasks_own(settings, each_step):
    env = make_env(settings, [0, 1], training=True)
    steps = [env.step([0, 0]) for _ in range(40)]
    episodes = [episode for step in steps for episode in step.episodes]
    assert len(episodes) > 4 and all(episode.score == each_step * episode.length for episode in episodes)
    assert steps[-1].rewards[0] != 1, "the agent still learns from the wrapper's rewards"
    plain = make_plain_env(settings)
    plain.reset()
    assert [plain.step(0)[1] for _ in range(3)] == [each_step] * 3


@pytest.mark.parametrize(
    "settings",
    [
        EnvSettings("CartPole-v1", wrappers=("gymnasium.wrappers:NormalizeObservation",)),
        EnvSettings("gymnasium:as_cleanrl_makes_it"),
    ],
)
def test_evaluation_sees_the_statistics_of_training_and_a_restart_goes_on_from_them(settings):
    training, saved = make_env(settings, [0, 1, 2], training=True), []
    for _ in range(400):
        training.step([0, 1, 1])
        saved += filter(None, [training.wrapper_state_if_moved()])
    state = json.loads(json.dumps(training.wrapper_state()))
    count = state["NormalizeObservation"]["obs_rms"]["count"]
    assert count > 3 * 400, "the batch shares one set"
    assert len(saved) < 200 and saved[-1]["NormalizeObservation"]["obs_rms"]["count"] > 0.97 * count

    rms, raw = training.envs[2].env.get_wrapper_attr("obs_rms"), gymnasium.make("CartPole-v1").reset(seed=9)[0]
    expected = pytest.approx((raw - rms.mean) / np.sqrt(rms.var), abs=1e-4)
    evaluation = make_env(settings, [9], state=state)
    assert evaluation.observations[0] == expected and make_plain_env(settings, state).reset(seed=9)[0] == expected
    evaluation.step([0])
    assert evaluation.wrapper_state() == state
    restarted = make_env(settings, [9], training=True, state=state)
    assert restarted.wrapper_state()["NormalizeObservation"]["obs_rms"]["count"] == count + 1


def test_a_wrapper_of_the_users_keeps_its_state_dict():
    settings = EnvSettings("CartPole-v1", wrappers=("gymnasium:Peak",))
    training = make_env(settings, [0], training=True)
    for _ in range(30):
        training.step([0])
    state = json.loads(json.dumps(training.wrapper_state(), allow_nan=False))
    assert make_env(settings, [5], state=state).envs[0].env.peak == training.envs[0].env.peak > 1
    assert make_env(EnvSettings("CartPole-v1"), [0], training=True).wrapper_state_if_moved() is None
