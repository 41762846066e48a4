"""`eval --goals` tells a manager that matters from one that does not."""

import pytest
import torch
from harness import LEAN
from torch.testing import assert_close

from rlaunch.play import goals
from rlaunch.train import checkpoint


def test_the_constant_goal_is_the_mean_direction():
    recorded = torch.tensor([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]])
    assert_close(goals.constant(recorded)(torch.zeros(1, 3, 2)), torch.tensor([3.0, 1]).expand(1, 3, 2) / 10**0.5)


@pytest.mark.parametrize(("steps", "stretch"), [(50, 5), (3, 3)])
def test_shuffled_goals_are_whole_stretches_from_any_game_and_moment(steps, stretch):
    times, games = torch.meshgrid(torch.arange(steps), torch.arange(4), indexing="ij")
    shuffled = goals.Shuffled(torch.stack([times, games], -1), 5, seed=0)
    given = torch.cat([shuffled(torch.zeros(1, 4, 2)) for _ in range(200 * stretch)]).unflatten(0, (200, stretch))
    assert (given.diff(dim=1) == torch.tensor([1, 0])).all()
    assert given[..., 0].unique().tolist() == list(range(steps))
    assert given[:, :, 0, 1].unique().tolist() == [0, 1, 2, 3]


def test_a_worker_that_needs_its_goals_loses_its_score_without_them(cli):
    tiny = ("agent.dense=[]", "agent.feudal.goal_size=1", "agent.feudal.embedding=1")
    cli.run(
        "up", "walk-feudal", *LEAN, "-w", 1, "-m", "child", "--name=run", "--steps=1", *(f"--set={key}" for key in tiny)
    )
    saved = checkpoint.load_latest(cli.dir(), print)
    # The goal is the cue's sign, and the worker walks where the goal points.
    weights = {name: saved.weights[name].zero_() for name in saved.weights if not name.startswith("encoder.")}
    weights["latent.weight"][0, 0] = weights["manager.weight_ih"][2] = weights["goal_projection.weight"][0] = 1
    weights["action_embeddings.bias"][:] = torch.tensor([-100, 100])
    checkpoint.save(saved, cli.folder / "obedient.pt")

    play = ("eval", "--checkpoint", "obedient.pt", "--episodes", 100, "--goals")
    constant = cli.json(*play, "Constant")
    assert (constant["goals"], constant["own_goals"]["mean_return"]) == ("constant", 1)
    assert constant["mean_return"] < 0.7  # it is right for one of the two cues
    first, *_, last = cli.run(*play, "shuffled").stdout.splitlines()
    assert float(first.split()[2]) < 0.7 and "shuffled goals" in last and "scores 1.00" in last
    assert "one of them" in cli.refused(*play, "constant", "--start-levels", 100)
