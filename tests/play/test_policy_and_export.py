"""A policy in the user's own loop, from `load_policy` and from ONNX, does what it does in `eval`."""

import random

import gymnasium
import numpy as np
import pytest
import torch
from checkpoints import run_from_elsewhere
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.api import load_policy
from rlaunch.common.errors import UserError
from rlaunch.envs.augment import ROBOT_COLOURS, make_augmenter
from rlaunch.envs.observations import ImageReader
from rlaunch.play.export import open_session, to_onnx
from rlaunch.play.preprocessing import Part, recenter
from rlaunch.play.trained import PlayOptions, Trained


class Everything(gymnasium.Env):
    """Every kind of observation at once. The reward is the action, and so tells whether it was the same."""

    def __init__(self, actions="box"):
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (3, 50, 60), np.uint8), board=spaces.Box(-1, 3, (4, 4), np.int8),
            more=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,), np.float64)]), text=spaces.Text(5),
        )  # fmt: skip
        kinds = {"box": spaces.Box(2, 9, (2, 1)), "choices": spaces.MultiDiscrete([3, 4], start=[1, 0])}
        self.action_space = kinds[actions]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        return self.observation_space.sample(), float(action.sum()), self.time == 12, False, {}


gymnasium.register("Everything-v0", Everything)
STEPS = 30
CASES = {
    "feudal on Pong's pixels": ["pong-feudal"],
    "r2d2, which reads rewards": ["cartpole-r2d2"],
    "ppo on a Dict, with Box actions": [
        "cartpole-ppo", "env.id=Everything-v0", "env.colour=true", "env.frames=3", "agent.normalise=running",
    ],
}  # fmt: skip


def as_eval_plays(run):
    player = Trained(run, PlayOptions(greedy=True)).player([7])
    size, seen = player.agent.action_distribution.size, []
    with torch.no_grad():
        for _ in range(STEPS):
            choice = player.choose()
            seen.append([*choice.outputs[0, :size], player.step(choice).rewards[0]])
    return np.array(seen)


def in_a_plain_loop(env, reset, act):
    (observation, _), reward, seen = env.reset(seed=7), 0.0, []
    reset()
    for _ in range(STEPS):
        action, outputs = act(observation, reward)
        observation, reward, terminated, truncated, _ = env.step(action)
        seen.append([*outputs, reward])
        if terminated or truncated:
            observation, _ = env.reset()
            reset()
    return np.array(seen)


def loaded_policy_plays(policy):
    return in_a_plain_loop(policy.make_env(), policy.reset, lambda seen, _: (policy.act(seen, True), policy.outputs))


@pytest.mark.parametrize("case", CASES)
def test_load_policy_and_onnxruntime_play_step_for_step_as_eval_does(case, tmp_path):
    run = run_from_elsewhere(tmp_path / "run", *CASES[case])
    expected, policy = as_eval_plays(run), load_policy(run.path)
    assert expected.std(0).max() > 0.01
    assert loaded_policy_plays(policy) == pytest.approx(expected, abs=1e-4)

    graph, model = to_onnx(policy)
    session, kept = open_session(model), {}

    def act(observation, reward):
        action, outputs, kept["state"] = session.run(None, graph.inputs(observation, reward, kept.get("state")))
        return action[()], outputs

    assert in_a_plain_loop(policy.make_env(), kept.clear, act) == pytest.approx(expected, abs=1e-3)
    assert str(tmp_path.parent).encode() not in model and b"site-packages" not in model


def test_the_command_writes_a_file_that_samples_as_the_policy_does(cli):
    run = run_from_elsewhere(cli.folder / "run", "cartpole-ppo", "env.id=Acrobot-v1")
    result = cli.json("export", run.path, "--sample", "-o", "a.onnx")
    assert result["inputs"] == {
        "observation": {"type": "float32", "shape": [6]},
        "state": {"type": "float32", "shape": [1]},
    }
    session, policy = open_session((cli.folder / "a.onnx").read_bytes()), load_policy(run.path, seed=0)
    given = {"observation": np.array([1, 0, 1, 0, 0, 0], np.float32), "state": np.zeros(1, np.float32)}
    ours = [policy.act(given["observation"]) for _ in range(2000)]
    theirs = [session.run(None, given)[0] for _ in range(20_000)]
    chances = torch.from_numpy(policy.outputs).softmax(0).numpy()
    assert chances.max() - chances.min() > 0.15
    for actions in (ours, theirs):  # onnxruntime's are unseeded, and 0.04 is eleven standard errors of theirs
        assert np.bincount(actions) / len(actions) == pytest.approx(chances, abs=0.04)
    assert ".onnx" in cli.refused("export", run.path, "-o", "a.pt")


def test_wrappers_stay_with_the_environment_and_loading_disturbs_no_generator(tmp_path):
    stacked = "env.wrappers=[{'gymnasium.wrappers:FrameStackObservation': {stack_size: 2}}]"
    choices = ("env.id=Everything-v0", "env.options.actions=choices")
    run = run_from_elsewhere(tmp_path / "run", "cartpole-a3c", *choices, stacked)
    expected = as_eval_plays(run)
    before = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    policy = load_policy(run.path)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    with pytest.raises(UserError, match=r"env\.wrappers.*make_env"):
        policy.act(Everything().reset()[0])
    assert loaded_policy_plays(policy) == pytest.approx(expected, abs=1e-4)


sides = st.tuples(st.integers(1, 12), st.integers(1, 12))


@given(sides, sides, st.booleans(), st.sampled_from([None, "luminance", "mean", "green"]))
def test_exported_pictures_equal_pillows_to_the_last_bit(size, factors, divides, grey):
    shape = (*(side * factor if divides else 7 * factor for side, factor in zip(size, factors, strict=True)), 3)
    reader = ImageReader(shape=shape, axes="hwc", size=size, grey=grey)
    picture = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    assert np.array_equal(Part(reader)(torch.from_numpy(picture)), reader.read(picture))


@pytest.mark.parametrize("columns", [[], [0], [20, 21, 25], [63]])
def test_exported_recentering_equals_that_of_training(columns):
    image = np.random.default_rng(0).integers(100, size=(64, 64, 3), dtype=np.uint8)
    image[58, columns] = list(ROBOT_COLOURS[0].to_bytes(3))
    assert np.array_equal(recenter(torch.from_numpy(image)), make_augmenter("recenter", 0, False)(image[None])[0])
