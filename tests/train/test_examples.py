"""The DQN and SAC examples learn, and get all that the shipped agents get."""

import ast
import shutil
import sys

import gymnasium
import numpy as np
import pytest
from harness import LEAN, REPOSITORY

from rlaunch.api import load_policy
from rlaunch.train import checkpoint

EXAMPLES = REPOSITORY / "examples"


def train(cli, name, target):
    """A run with one process repeats exactly, and the profile's steps are several times what it needs."""
    shutil.copy(EXAMPLES / f"{name}.py", cli.folder)
    arguments = ("--mode", "child", "--name", "run", "--seed", 0, "--set", f"target_return={target}")
    assert f"reached a mean return of {target}" in cli.run("up", EXAMPLES / f"{name}.yaml", *LEAN, *arguments).text


@pytest.mark.parametrize("name", ["dqn.py", "sac.py"])
def test_an_example_uses_only_the_api(name):
    nodes = list(ast.walk(ast.parse((EXAMPLES / name).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in imported if module.startswith("rlaunch")} == {"rlaunch.api"}


def test_dqn_learns_cartpole_and_its_optimizer_goes_on_after_a_resume_and_a_kill(cli):
    train(cli, "dqn", 120)
    assert cli.json("eval", "run", "--episodes", 30)["mean_return"] > 50  # random play gives 22
    first = checkpoint.load_latest(cli.dir(), print)

    changes = ("target_return=null", "optimizer.learning_rate=1e-4", "checkpoints.every_seconds=0.5")
    cli.run("resume", "run", "--mode", "nohup", *(word for change in changes for word in ("--set", change)))
    assert "Loaded the replay buffer" in cli.dir().log("worker-0").read_text()
    cli.until_restarted("worker-0", cli.kill("worker-0"))
    cli.until(lambda _: checkpoint.load_latest(cli.dir(), print).tally.updates > first.tally.updates)
    cli.run("down", "run")

    last = checkpoint.load_latest(cli.dir(), print)
    adam = last.optimizer["optimizer"]["state"]
    assert {int(state["step"]) for state in adam["state"].values()} == {last.tally.updates}
    assert last.tally.step > first.tally.step and adam["param_groups"][0]["lr"] == 1e-4


def test_sac_learns_pendulum_and_plays_it_in_a_plain_loop(cli, monkeypatch):
    train(cli, "sac", -500)
    monkeypatch.syspath_prepend(cli.folder)
    policy, env = load_policy(cli.dir().path, trust=True), gymnasium.make("Pendulum-v1")
    del sys.modules["sac"]
    returns = np.zeros(10)
    for episode in range(len(returns)):
        observation, _ = env.reset(seed=episode)
        policy.reset()
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation, greedy=True))
            returns[episode] += reward
    assert returns.mean() > -700  # random play gives -1,200
