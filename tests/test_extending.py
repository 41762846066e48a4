"""Algorithms and families come from outside, with no edit to rlaunch."""

import pytest
import torch
import yaml
from documented import example
from harness import LEAN

from rlaunch import api
from rlaunch.algos.algorithms import ALGORITHMS, nearest_parent


def test_a_synchronous_algorithm_learns_on_a_family_and_both_live_in_the_users_folder(cli):
    files = {"reinforce.py": "class Reinforce", "corridors.py": "class Corridor", "mine.yaml": "corridors:CORRIDORS"}
    for name, text in files.items():
        cli.write(name, example("extending.md", text))
    done = cli.run("up", "mine.yaml", *LEAN, "--workers", 2, "--mode", "child", "--seed", 0)
    assert set(cli.status("mine")["by_name"]) == {"worker-0", "worker-1"}  # the synchronous loop has no server
    assert "reached a mean return of 10" in done.text
    result = cli.json("eval", "mine", "--episodes", 100)
    assert result["mean_return"] > 5  # random play gives 1.7
    assert result["normalised"] == pytest.approx(result["mean_return"] / 10) and result["metrics"]["place"] > 2.5


def test_the_manuals_subclass_of_ppo_adds_its_term_to_the_loss():
    exec(example("extending.md", "class Penalised"), names := {})
    settings = yaml.safe_load(example("extending.md", "penalised:Penalised"))["agent"]
    agent = names["Penalised"](api.Spaces((4,), 2), api.AgentSettings(**settings, trains_as="ppo"))
    never, steps = torch.zeros(4, 2).bool(), torch.ones(3, 2).nonzero().T
    rollout = api.Rollout(
        torch.randn(4, 2, 4), never, never[1:].long(), torch.ones(3, 2), never[1:], (), torch.randn(3, 2, 3)
    )
    batch, _ = agent.prepare(rollout, lambda sums: sums)
    (loss, terms), (plain, _) = agent.sample_loss(batch, *steps), api.PPO.sample_loss(agent, batch, *steps)
    added = settings["options"]["penalty"] * terms["feature_size"].item()
    assert added > 0 and (loss - plain).item() == pytest.approx(added, abs=1e-5)


@pytest.mark.parametrize(
    ("parent", "loop"),
    [
        ("Agent", "asynchronous"), ("A3C", "asynchronous"), ("FeUdal", "asynchronous"), ("PPO", "synchronous"),
        ("SynchronousAgent", "synchronous"), ("VTrace", "central"), ("R2D2", "central"),
        ("StandaloneAgent", "standalone"),
    ],
)  # fmt: skip
def test_a_subclass_trains_in_its_parents_loop(parent, loop):
    assert ALGORITHMS[nearest_parent(type("Mine", (getattr(api, parent),), {}))].loop == loop
