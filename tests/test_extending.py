"""Algorithms and families come from outside, with no edit to rlaunch."""

import pytest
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
