"""Vector environments give what single ones do, however they reset, and a mask is found wherever it is kept."""

import sys
import types
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rlaunch.common.errors import UserError
from rlaunch.envs.make import make_env, make_plain_env
from rlaunch.envs.settings import EnvSettings


class Count(gymnasium.Env):
    """Shows its time and length, and pays 1 a step. Only two actions are legal, and any other is an error.

    Episodes last 3, 4, 5 ... steps, beginning with `first`. An even one terminates, and an odd one is truncated.
    """

    action_space = spaces.Discrete(4)

    def __init__(self, first=3, mask="info"):
        self.length, self.where = first - 1, mask
        self.observation_space = spaces.Box(0, 99, (2,))
        if mask == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), seen=self.observation_space)
        if mask == "method":
            self.action_masks = self.legal

    def legal(self):
        return (np.arange(4) + self.time) % 4 < 2

    def observe(self):
        seen = np.float32([self.time, self.length])
        if self.where == "observation":
            return {"action_mask": self.legal().astype(np.int8), "seen": seen}, {}
        return seen, {"action_mask": self.legal()} if self.where == "info" else {}

    def reset(self, seed=None, options=None):
        self.time, self.length = 0, self.length + 1
        return self.observe()

    def step(self, action):
        assert self.where is None or self.legal()[action]
        self.time += 1
        (seen, info), is_last = self.observe(), self.time == self.length
        return seen, 1.0, is_last and self.length % 2 == 0, is_last and self.length % 2 == 1, info


def vector(kind, mode, mask="info", size=2):
    return kind([partial(Count, 3 + 2 * index, mask) for index in range(size)], autoreset_mode=mode)


def wrapped(mode, mask="info"):
    """Nothing can be assumed of how it resets, as of any other class. Its wrapper scales the rewards."""
    return wrappers.vector.ClipReward(vector(SyncVectorEnv, mode, mask), max_reward=0.5)


@pytest.fixture
def settings_of(monkeypatch):
    def settings_of(factory, **settings):
        module = types.ModuleType("theirs")
        module.make = factory
        monkeypatch.setitem(sys.modules, "theirs", module)
        return EnvSettings("theirs:make", **settings)

    return settings_of


FACTORIES = {
    **{f"single, {mask}": partial(Count, mask=mask) for mask in ("info", "method", "observation")},
    "sync": partial(vector, SyncVectorEnv, AutoresetMode.NEXT_STEP, "method"),
    "async": partial(vector, AsyncVectorEnv, AutoresetMode.NEXT_STEP, "method"),
    "async, same step": partial(vector, AsyncVectorEnv, AutoresetMode.SAME_STEP, "observation"),
    **{
        f"wrapped, {mode.value}, {mask}": partial(wrapped, mode, mask)
        for mode in AutoresetMode
        for mask in ("info", None)
    },
}


@pytest.mark.parametrize("max_steps", [None, 4])
@pytest.mark.parametrize("kind", FACTORIES)
def test_every_kind_plays_whole_episodes_of_legal_actions(settings_of, kind, max_steps):
    is_masked, random, episodes = "None" not in kind, np.random.default_rng(0), []
    with closing(make_env(settings_of(FACTORIES[kind], max_steps=max_steps), [0, 1, 2])) as env:
        assert (env.spaces.masked, env.spaces.shape) == (is_masked, (2 + 4 * is_masked,))
        for _ in range(60):
            before, step = env.observations.copy(), env.step(env.random_actions(random))
            episodes += step.episodes
            ended = {episode.slot: episode for episode in step.episodes}
            for slot, (time, length, *_) in enumerate(before):
                if episode := ended.get(slot):
                    assert episode.score == episode.length == time + 1 == min(length, max_steps or length)
                    assert step.terminated[slot] == (time + 1 == length and length % 2 == 0) != step.truncated[slot]
                    assert step.terminated[slot] or step.final_observations[slot][:2].tolist() == [time + 1, length]
                elif step.terminated[slot] or step.truncated[slot]:  # it waits for a pool that resets when it will
                    assert kind.startswith("wrapped") and "Disabled" not in kind and step.rewards[slot] == 0
                    assert step.terminated[slot] or (step.final_observations[slot] == before[slot]).all()
                else:
                    assert step.observations[slot, :2].tolist() == [time + 1, length]
                    assert step.rewards[slot] == (0.5 if kind.startswith("wrapped") else 1)
    assert all(sum(episode.slot == slot for episode in episodes) >= 5 for slot in range(3))


@pytest.mark.parametrize("kind", ["sync", "async", "wrapped, SameStep, info", "wrapped, Disabled, info"])
def test_the_users_own_loop_gets_one_environment_of_a_vector(settings_of, kind):
    with closing(make_plain_env(settings_of(FACTORIES[kind]))) as env:
        for length in (3, 4, 5, 6):
            (seen, _), steps = env.reset(), []
            for time in range(int(seen[1])):
                steps.append(env.step(-time % 4))
            assert seen[1] >= length and sum(step[1] for step in steps) == steps[-1][0][0] == seen[1]
            assert [step[2] or step[3] for step in steps].index(True) == len(steps) - 1


def test_a_factory_is_asked_for_the_whole_batch_and_stepped_in_one_call(settings_of):
    made = []

    def make(num_envs):
        made.append(gymnasium.make_vec("CartPole-v1", num_envs))
        return made[-1]

    env = make_env(settings_of(make), range(16))
    episodes = [episode for _ in range(40) for episode in env.step([0] * 16).episodes]
    assert [pool.num_envs for pool in made] == [16] and env.batch_multiple == 1
    assert len(episodes) > 40 and all(7 < episode.length == episode.score < 12 for episode in episodes)
    assert make_env(settings_of(lambda: make(6)), range(8)).batch_multiple == 6
    with pytest.raises(UserError, match=r"gymnasium\.wrappers\.vector"):
        make_env(settings_of(make, wrappers=("gymnasium.wrappers:TimeAwareObservation",)), [0])


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv, "outside"])
def test_the_normalisers_of_a_vector_environment_are_saved_and_hide_no_return(settings_of, kind):
    def make():
        if kind == "outside":
            return wrappers.vector.NormalizeReward(
                wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2))
            )
        return kind(
            [lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")))] * 2
        )

    env = make_env(settings_of(make), [0, 1], training=True)
    episodes = [episode for _ in range(40) for episode in env.step([0, 0]).episodes]
    assert episodes and all(episode.score == episode.length for episode in episodes)
    state = env.wrapper_state()
    frozen = make_env(settings_of(make), [0, 1], state=state)
    frozen.step([0, 0])
    assert state["NormalizeObservation"]["obs_rms"]["count"] > 80 and frozen.wrapper_state() == state


@pytest.mark.xdist_group("games")  # envpool takes seconds to load, once in each process
def test_envpool_is_one_seeded_batch_that_loses_no_step_to_a_reset():
    def play(seeds):
        env = make_env(EnvSettings("envpool:CartPole-v1", max_steps=9), seeds)
        return env, [env.step([0] * 4) for _ in range(30)]

    (env, steps), (again, _), (other, _) = play([1, 2, 3, 4]), play([1, 2, 3, 4]), play([5, 6, 7, 8])
    assert all((step.rewards == 1).all() for step in steps) and env.reward_threshold(iter(())) == 475
    assert {episode.length for step in steps for episode in step.episodes} <= {8, 9}
    assert (env.observations == again.observations).all() and (env.observations != other.observations).all()
    with pytest.raises(UserError, match="Did you mean 'CartPole-v1'"):
        make_env(EnvSettings("envpool:CartPol-v1"), [0])


def test_taxis_mask_is_followed_unless_it_is_switched_off():
    (taxi,) = (name for name in gymnasium.registry if name.startswith("Taxi-"))
    env, random = make_env(EnvSettings(taxi), [0, 1]), np.random.default_rng(0)
    assert min(env.step(env.random_actions(random)).rewards.min() for _ in range(300)) == -1  # an illegal move costs 10
    assert not make_env(EnvSettings(taxi, action_masks=False), [0]).spaces.masked


def test_each_part_of_a_multi_discrete_action_has_a_mask_and_a_wrong_mask_is_explained(settings_of):
    class Parts(Count):
        action_space = spaces.MultiDiscrete([2, 3])

        def legal(self):
            return np.array([0, 0]), np.array([0, 0, 1])

    env = make_env(settings_of(Parts), range(20))
    assert env.observations[0, -5:].tolist() == [1, 1, 0, 0, 1]
    assert set(map(tuple, env.random_actions(np.random.default_rng(0)))) == {(0, 2), (1, 2)}
    Parts.legal = Count.legal
    with pytest.raises(UserError, match=r"mask has 4 entries.*5 choices"):
        make_env(settings_of(Parts), [0])
