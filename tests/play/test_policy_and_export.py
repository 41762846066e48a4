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
from rlaunch.envs.wrappers import After
from rlaunch.play.export import Part, open_session, recenter, to_onnx
from rlaunch.play.policy import PlayOptions, Trained


class Everything(gymnasium.Env):
    """Every kind of observation at once. The reward grows with the action, and so tells whether it was the same."""

    def __init__(self, actions="box"):
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (3, 50, 60), np.uint8), board=spaces.Box(-1, 3, (4, 4), np.int8),
            more=spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2,), np.float64)]), text=spaces.Text(5),
        )  # fmt: skip
        kinds = {
            "box": spaces.Box(-0.1, 0.3, (2, 1), np.float64),
            "choices": spaces.MultiDiscrete([3, 4], start=[1, 0]),
            "one": spaces.Discrete(3, start=2),
        }
        self.action_space = kinds[actions]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.time += 1
        return self.observation_space.sample(), float(np.sum(action)) * self.time / 50, self.time == 12, False, {}


gymnasium.register("Everything-v0", Everything)
STEPS = 30
CASES = {
    "feudal on Pong's pixels": ["pong-feudal", "env.id=PongDeterministic-v4"],  # sticky actions would differ
    "r2d2, which reads rewards": ["cartpole-r2d2", "env.id=Everything-v0", "env.options.actions=one"],
    "sac": ["cartpole-ppo", "env.id=Pendulum-v1", "agent.name=sac"],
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
    if case.startswith("ppo"):  # its environment asserts that each action is within bounds that float32 cannot hold
        graph, model = to_onnx(policy, sample=True)
        session = open_session(model)
        rewards = in_a_plain_loop(policy.make_env(), kept.clear, act)[:, -1]
        assert len(set(rewards)) > STEPS / 2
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
    cli.write("policy.onnx", "another run's")
    assert "-o policy.onnx" in cli.refused("export", run.path)


def test_r2d2_is_never_given_a_reward_that_it_did_not_earn(tmp_path):
    shaped = "env.wrappers=[{'gymnasium.wrappers:ClipReward': {max_reward: 0.1}}]"
    run = run_from_elsewhere(tmp_path / "run", *CASES["r2d2, which reads rewards"], shaped)
    policy, expected = load_policy(run.path), as_eval_plays(run)
    played = loaded_policy_plays(policy)
    assert played[:, :-1] == pytest.approx(expected[:, :-1], abs=1e-4)
    assert played[:, -1].max() > 0.4 and expected[:, -1].max() < 0.11, "the user's loop gets the task's own rewards"
    observation = Everything().reset()[0]
    policy.reset()
    policy.act(observation)
    with pytest.raises(UserError, match="reward=reward"):
        policy.act(observation)
    policy.act(observation, reward=0.1)


def test_a_loaded_policy_forgets_at_a_lost_life_as_it_does_in_eval(tmp_path, monkeypatch):
    run = run_from_elsewhere(
        tmp_path / "run",
        "pong-a3c",
        "env.id=MsPacmanDeterministic-v4",
        "env.atari.life_signal=true",
        "env.atari.noop_starts=1",
    )
    policy = load_policy(run.path)
    env, lives = policy.make_env(), []
    After(env, "step", lambda result: lives.append(result[4]["lives"]) or result)
    monkeypatch.setitem(globals(), "STEPS", 400)
    played = in_a_plain_loop(env, policy.reset, lambda seen, _: (policy.act(seen, True), policy.outputs))
    assert len(set(lives)) > 1 and played == pytest.approx(as_eval_plays(run), abs=1e-3)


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


def test_a_loaded_and_an_exported_policy_take_only_legal_actions(tmp_path):
    (taxi,) = (name for name in gymnasium.registry if name.startswith("Taxi-"))
    policy = load_policy(run_from_elsewhere(tmp_path / "run", "cartpole-ppo", f"env.id={taxi}").path, seed=0)
    graph, model = to_onnx(policy, sample=True)
    session, env, taken = open_session(model), policy.make_env(), set()
    assert graph.input_names == ["observation", "action_mask", "state"]
    observation, info = env.reset(seed=0)
    for _ in range(150):
        exported = session.run(None, graph.inputs(observation, mask=info["action_mask"]))[0]
        action = policy.act(observation)
        assert info["action_mask"][[action, exported]].all()
        observation, _, _, _, info = env.step(action)
        taken.add(int(exported))
    assert len(taken) > 2
    policy.act(observation)
    with pytest.raises(UserError, match="mask=mask"):
        policy.act(observation)
    assert policy.act(observation, mask=[0, 0, 0, 0, 0, 1]) == 5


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
