"""What an agent sees of each kind of observation, and what rlaunch says about it."""

import random
import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from rlaunch.common.errors import UserError
from rlaunch.config.load import load_profile, locate, parse_assignment
from rlaunch.envs.base import Part
from rlaunch.envs.make import make_env, study, survey
from rlaunch.envs.settings import EnvSettings
from rlaunch.runs import migrations

RED, GREEN = (200, 0, 0), (0, 102, 0)  # equally bright


class Shows(gymnasium.Env):
    """Shows the given observations in turn, or samples of its space."""

    action_space = Discrete(2)

    def __init__(self, space, values=()):
        self.observation_space, self.values, self.time = space, values, -1

    def reset(self, seed=None, options=None):
        self.time += 1
        return self.values[self.time % len(self.values)] if self.values else self.observation_space.sample(), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.fixture
def make(monkeypatch):
    def make(factory, render=False, seed=0, **settings):
        module = types.ModuleType("theirs")
        module.make = factory
        monkeypatch.setitem(sys.modules, "theirs", module)
        return make_env(EnvSettings("theirs:make", **settings), [seed], render)

    return make


@pytest.mark.parametrize(
    ("space", "shape", "seen"),
    [
        (Box(0, 255, (96, 96, 3), np.uint8), (42, 42, 2), "a 42x42 grey image (from 96x96), in a stack of the last 2"),
        (Box(0, 255, (4, 84, 84), np.uint8), (42, 42, 4), "a stack of 4 frames, each a 42x42 grey image"),
        (Box(0, 255, (4, 84, 84, 3), np.uint8), (42, 42, 4), "a stack of 4 frames"),
        (Box(0, 1, (8, 8, 2), np.uint8), (8, 8, 4), "an 8x8 grid of 2 planes"),
        (Box(0, 1, (10, 10, 4), bool), (10, 10, 8), "a 10x10 grid of 4 planes"),
        (MultiBinary((6, 5, 5)), (5, 5, 12), "a 5x5 grid of 6 planes"),
        (Box(0, 255, (7, 7, 3), np.uint8), (7, 7, 6), "a 7x7 grid of 3 symbols a cell"),
        (Box(0, 5, (40, 40), np.uint8), (40, 40, 2), "a 40x40 grid of 1 symbol a cell"),
        (Box(-1, 1, (3, 3), np.int8), (3, 3, 2), "a 3x3 grid of 1 symbol a cell"),
        (Box(-1, 1, (5, 5), np.float32), (25,), "25 numbers"),
        (Tuple([Discrete(3, start=1), MultiDiscrete([2, 4])]), (9,), "0: one of 3 values, 1: 2 choices"),
    ],
)
def test_each_kind_of_observation_is_read_as_what_it_is(make, space, shape, seen):
    env = make(lambda: Shows(space))
    assert env.step([0]).observations.shape[1:] == env.spaces.shape == shape
    assert seen in survey(env).summary


def test_a_grid_keeps_every_cell(make):
    board = np.array([[-1, 0, 1], [1, 1, 0]], np.int8)
    env = make(lambda: Shows(Box(-1, 1, (2, 3), np.int8), [board]), frames=1)
    assert env.observations[0, ..., 0].tolist() == [[0, 1, 2], [2, 2, 1]]
    assert env.spaces.parts == (Part("", "grid", (2, 3, 1), 3),)


def test_a_dict_is_packed_in_order_and_its_text_is_left_out_with_a_notice(make):
    space = Dict(a=Box(0, 3, (2, 2), np.uint8), b=Dict(c=Discrete(3), d=Text(9)), e=Box(-9, 9, (1,)))
    values = [{"a": np.array([[0, 1], [2, 3]], np.uint8), "b": {"c": n, "d": "go" * n}, "e": [n / 2]} for n in (1, 2)]
    env = make(lambda: Shows(space, values))
    assert env.step([0]).observations[0].tolist() == [0, 1, 2, 3, 0, 1, 0, 0.5, 0, 1, 2, 3, 0, 0, 1, 1]
    assert [(part.name, part.kind) for part in env.spaces.parts] == [("a", "grid"), ("b.c", "vector"), ("e", "vector")]
    found = survey(env)
    assert "Left out" in found.summary and "b.d" in found.summary and "'b.d' changes" in found.warnings[0]


def test_colour_tells_red_from_green_and_its_loss_is_warned_of(make):
    def lights():
        return Shows(Box(0, 255, (48, 48, 3), np.uint8), [np.full((48, 48, 3), c, np.uint8) for c in (RED, GREEN)])

    assert "env.colour=true" in survey(make(lights)).warnings[0]
    env = make(lights, colour=True)
    assert env.step([0]).observations[0, 5, 5].tolist() == [*RED, *GREEN]
    assert survey(env).warnings == []


def test_symbols_that_pass_for_a_picture_or_leave_their_bounds_are_warned_of(make):
    maps = [np.eye(1, 84 * 84, n, dtype=np.uint8).reshape(84, 84) for n in range(9)]
    assert "env.observations=grid" in survey(make(lambda: Shows(Box(0, 255, (84, 84), np.uint8), maps))).warnings[0]
    assert survey(make(lambda: Shows(Box(0, 255, (84, 84), np.uint8), maps), observations="grid")).warnings == []
    env = make(lambda: Shows(Box(0, 3, (2, 2), np.int64), [np.array([[-1, 0], [3, 9]])]), frames=1)
    assert env.observations.ravel().tolist() == [0, 0, 3, 3] and "outside the bounds" in survey(env).warnings[0]


def test_minigrid_needs_no_wrapper():
    env = make_env(EnvSettings("minigrid:MiniGrid-DoorKey-5x5-v0", frames=1), [3])
    theirs, _ = gymnasium.make("MiniGrid-DoorKey-5x5-v0").reset(seed=3)
    assert env.observations[0].tolist() == [*np.eye(4)[theirs["direction"]], *theirs["image"].ravel()]
    assert env.spaces.parts[1] == Part("image", "grid", (7, 7, 3), 11)
    found = survey(env)
    assert "mission" in found.summary and found.warnings == []


def test_a_stored_run_keeps_seeing_what_it_was_trained_on(make):
    def stored(**env):
        return migrations.profile({"version": 1, "env": env})["env"].get("observations", "auto")

    treatment = stored(id="theirs:make")
    planes = np.full((8, 8, 2), (2, 7), np.uint8)
    env = make(lambda: Shows(Box(0, 9, (8, 8, 2), np.uint8), [planes]), observations=treatment)
    assert env.spaces.shape == (42, 42, 2) and env.spaces.parts == () and (env.observations == 4).all()
    assert stored(id="CartPole-v1") == stored(id="theirs:make", observations="auto") == "auto"


def test_wrappers_apply_in_order_with_keywords_as_people_type_them():
    typed = "env.wrappers=[gymnasium.wrappers.TimeAwareObservation, {'gymnasium.wrappers:ClipReward': {max_reward: 1e-1}}, {'gymnasium.wrappers:FrameStackObservation': {stack_size: 3}}]"  # noqa: E501
    settings = load_profile(locate("cartpole-ppo"), [parse_assignment(typed)]).env
    assert settings.wrappers[0] == "gymnasium.wrappers:TimeAwareObservation"
    step = make_env(settings, [0]).step([0])
    assert step.observations.shape == (1, 15) and step.observations[0, -1] == 1 and step.rewards == np.float32(0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrappers": ("gymnasium.wrappers:FrameStackObservation",)}, "stack_size"),
        ({"wrappers": ("gymnasium.wrappers:TimeAwareObservaton",)}, "TimeAwareObservation"),
        ({"wrappers": ("nowhere:Wrapper",)}, "No module named 'nowhere'"),
        ({"wrappers": ("builtins:repr",)}, "no environment"),
        ({"options": {"gravity": 3}}, "takes no keyword 'gravity'"),
    ],
)
def test_a_wrong_wrapper_or_option_is_explained(settings, message):
    with pytest.raises(UserError, match=message):
        make_env(EnvSettings("CartPole-v1", **settings), [0])


def test_an_observation_that_belies_its_space_is_explained(make):
    with pytest.raises(UserError, match=r"shape \(3,\), but `observation_space` says \(2,\)"):
        make(lambda: Shows(Box(0, 1, (2,)), [np.zeros(3)]))


def test_a_factory_needs_no_render_mode_and_an_environment_no_render_modes(make):
    assert make(lambda: gymnasium.make("CartPole-v1"), render=True).envs[0].render().shape == (400, 600, 3)

    class Bare(Shows):
        metadata = {}

    assert make(lambda: Bare(Box(0, 3, (4, 5), np.uint8)), render=True).envs[0].render().shape == (4, 5, 3)


def test_the_seed_reaches_the_global_generators(make):
    def dice():
        return Shows(Box(0, 1, (2,)), [np.array([np.random.random(), random.random()])])

    first, again, other = (make(dice, seed=seed).observations for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_old_gym_environments_play_or_the_error_names_gym(make):
    import gym

    class Old(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

        def reset(self):
            return np.zeros(1)

        def step(self, action):
            return np.ones(1), 3.0, True, {"TimeLimit.truncated": bool(action)}

    env = make(Old)
    assert [(step.terminated[0], step.truncated[0]) for step in map(env.step, ([0], [1]))] == [(1, 0), (0, 1)]
    assert make(lambda: gym.make("CartPole-v1")).step([0]).rewards == [1]

    class HalfMoved(Shows):
        def step(self, action):
            return np.ones(1), 0.0, False, {}

    with pytest.raises(UserError, match="old gym package"):
        make(lambda: HalfMoved(Box(0, 1, (1,)))).step([0])


class ParallelEnv:
    """As PettingZoo's, whose spaces are functions of an agent."""

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None):
        return {"left": np.zeros(1), "right": np.zeros(1)}, {}

    def step(self, actions):
        return self.reset()[0], {"left": 2, "right": -2}, {}, {}, {}


class LeftOnly(Shows):
    def __init__(self, both):
        super().__init__(both.observation_space("left"))
        self.both = both

    def step(self, action):
        observations, rewards, *_ = self.both.step({"left": action, "right": 0})
        return observations["left"], rewards["left"], True, False, {}


class TwoRewards(Shows):
    def step(self, action):
        return self.reset()[0], [1.0, 2.0], [False, False], False, {}


@pytest.mark.parametrize("wrappers", [(), ("gymnasium.wrappers:TimeAwareObservation",)])
@pytest.mark.parametrize(
    ("factory", "kind"),
    [
        (type("VecEnv", (), {}), "a vector environment .* that is not Gymnasium's"),
        (ParallelEnv, "a multi-agent environment"),
    ],
)
def test_what_is_no_environment_for_one_agent_is_named_in_one_line(make, factory, kind, wrappers):
    with pytest.raises(UserError, match=f"'theirs:make' gives {kind}") as refusal:
        make(factory, wrappers=wrappers)
    assert "\n" not in str(refusal.value)


def test_several_rewards_are_named_and_a_wrapper_can_make_one_agents_task_of_several(make, monkeypatch):
    with pytest.raises(UserError, match="multi-agent or multi-objective"):
        make(lambda: TwoRewards(Box(0, 1, (1,)))).step([0])
    monkeypatch.setattr(gymnasium, "LeftOnly", LeftOnly, raising=False)
    assert make(ParallelEnv, wrappers=("gymnasium:LeftOnly",)).step([0]).episodes[0].score == 2


def dot(side, row, value=255):
    picture = np.zeros((side, side, 3), np.uint8)
    picture[row, 5] = value
    return picture


@pytest.mark.parametrize(
    ("pictures", "size", "colour"),
    [
        ([np.kron(dot(10, row), np.ones((20, 20, 1), np.uint8)) for row in range(10)], (42, 42), False),
        ([dot(120, row) for row in range(120)], (120, 120), False),
        ([dot(20, 3, colour) for colour in (RED, GREEN)], (20, 20), True),
    ],
    ids=["large blocks", "one pixel that creeps", "small, and equally bright"],
)
def test_a_picture_is_shrunk_only_as_far_as_its_states_stay_apart(make, pictures, size, colour):
    make(lambda: Shows(Box(0, 255, pictures[0].shape, np.uint8), pictures))
    found = study(EnvSettings("theirs:make", frames=1))
    assert (found.settings.size, found.settings.colour) == (size, colour)
    assert found.spaces.shape == (*size, 3 if colour else 1)


@pytest.mark.parametrize(
    ("task", "change", "threshold", "steps"),
    [
        ("CartPole-v1", None, 475, 500),
        ("Pendulum-v1", None, None, 200),
        ("CartPole-v1", lambda reward: reward / 1000, 0.475, 500),
        ("FrozenLake-v1", lambda reward: reward * 1000, 700, 100),
        ("CartPole-v1", lambda reward: reward + random.random(), None, 500),
    ],
)
def test_a_tasks_threshold_is_in_the_units_of_its_reported_return(make, task, change, threshold, steps):
    make(lambda: gymnasium.wrappers.TransformReward(gymnasium.make(task), change) if change else gymnasium.make(task))
    found = study(EnvSettings("theirs:make"))
    assert (found.reward_threshold, found.episode_steps) == (threshold, steps)
