"""Every agent and loop on a GPU. These need no emulator, tmux or network: they play the built-in maze.

With RLAUNCH_TEST_DEVICE=cpu they run on the CPU, which checks the tests themselves.
"""

import os

import pytest
import torch
from harness import LEAN, eventually
from torch.testing import assert_close

from rlaunch.algos.make import make_agent
from rlaunch.algos.optimizers import REFRESH_EVERY
from rlaunch.config import load
from rlaunch.envs.make import make_env
from rlaunch.train.player import Player, RolloutBuffer
from rlaunch.train.weights import Updater

DEVICE = os.environ.get("RLAUNCH_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU")

MAZE = ("env.id=rlaunch/SparseMaze-v0", "env.max_steps=15")  # so that every rollout has episodes that are cut off


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def prepared(name, device):
    profile = load.load_profile(load.locate(name), [load.parse_assignment(setting) for setting in MAZE])
    env = make_env(profile.training_env, range(4), training=True)
    torch.manual_seed(0)
    return profile, env, make_agent(env.spaces, profile.agent).to(device)


@torch.inference_mode()
def played(agent, env, steps):
    player = Player(agent, env, 0)
    buffer = RolloutBuffer(steps, env.observations, player.starts, player.state)
    for _ in range(steps):
        choice = player.choose()
        step = player.step(choice)
        after = (step.truncated, step.observations, player.starts, step.final_observations)
        buffer.add(choice.actions, choice.outputs, player.rewards, *after)
    return buffer


@pytest.mark.parametrize("name", ["pong-a3c", "pong-feudal", "pong-vtrace", "pong-r2d2", "maze-icm"])
def test_acting_gives_the_cpus_outputs(name):
    outputs = []
    for device in ("cpu", DEVICE):
        _, env, agent = prepared(name, device)
        outputs.append(played(agent.eval(), env, 20).rollout("cpu").outputs)
    assert_close(*outputs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["pong-a3c", "pong-feudal", "pong-vtrace", "maze-icm"])
def test_learning_gives_the_cpus_gradient_and_the_optimiser_moves_the_weights(name):
    _, env, agent = prepared(name, "cpu")
    buffer, gradients = played(agent, env, 20), []
    for device in ("cpu", DEVICE):
        profile, _, agent = prepared(name, device)
        updater = Updater(agent, profile.optimizer)
        agent.loss(buffer.rollout(device))[0].backward()
        gradients.append(updater.weights.gradient.cpu().clone())
    assert gradients[0].norm() > 0 and (gradients[0] - gradients[1]).norm() <= 1e-3 * gradients[0].norm()

    before = updater.weights.trainable.clone()
    for step in range(REFRESH_EVERY + 1):
        updater.apply(updater.weights.gradient, step)
    assert 0 < (updater.weights.trainable - before).norm() < torch.inf


@pytest.mark.parametrize(
    ("profile", "process"),
    [
        ("pong-a3c", "worker-0"), ("pong-feudal", "worker-0"), ("maze-icm", "worker-0"),
        ("procgen-ppo", "worker-0"), ("pong-vtrace", "learner"), ("pong-r2d2", "learner"),
    ],
)  # fmt: skip
def test_a_run_trains_and_resumes_there_and_its_checkpoint_plays_without_a_gpu(cli, profile, process):
    settings = [f"--set={setting}" for setting in (*MAZE, "target_return=null")]
    settings += ["--set=replay.warm_up=1000"] * ("r2d2" in profile)
    cli.up(profile, *LEAN, *settings, "--workers", 2, *(["--gpus", 0] if DEVICE == "cuda" else []))
    eventually(lambda: cli.dir().progress.require().updates > 10)
    assert cli.process(process)["device"] == DEVICE
    cli.run("down")
    stopped = cli.status()["step"]
    assert cli.json("eval", "--episodes", 2, env={"CUDA_VISIBLE_DEVICES": ""})["step"] == stopped
    cli.run("resume")
    assert cli.until(lambda status: status["step"] > stopped)["by_name"][process]["device"] == DEVICE
