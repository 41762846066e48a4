"""Comparing runs."""

import csv
import io
import json
import signal
import subprocess
import urllib.request

import numpy as np
import pytest
from harness import RLAUNCH, eventually
from PIL import Image

pytestmark = pytest.mark.xdist_group("judging")


def test_a_sweep_ends_in_a_comparison_with_seeds_grouped(swept):
    learner, idler = swept.result["groups"]
    assert (learner["runs"], learner["settings"]) == (["s-1", "s-3"], {"optimizer.learning_rate": 0.003})
    finals = [swept.status(name)["mean_return"] for name in learner["runs"]]
    assert learner["final_return"] == pytest.approx(np.mean(finals))
    assert learner["interval"] == pytest.approx(12.706205 * abs(finals[0] - finals[1]) / 2)
    assert (learner["reached"], idler["reached"], idler["steps_to_threshold"]) == (2, 0, None)
    assert 0 < learner["steps_to_threshold"] <= 40_192


def test_compare_in_the_terminal_as_csv_and_as_a_picture(swept, pane):
    pane(swept, *RLAUNCH, "compare", "s", size=(100, 40)).shows("learning_rate=0.003", "±", "└──")
    printed = swept.run("compare", "s-1", "s-2", "--csv", "--plot", "curves.png").stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert [(row["name"], row["settings.optimizer.learning_rate"]) for row in rows] == [
        ("s-1", "0.003"),
        ("s-2", "0.0"),
    ]
    assert len(Image.open(swept.folder / "curves.png").getcolors(10**6)) > 50


def test_compare_follows_another_metric(swept):
    result = swept.json("compare", "s-1", "s-2", "--metric", "entropy", "--threshold", 0.69)
    learner, idler = result["groups"]
    assert result["metric"] == "entropy" and idler["reached"] == 1
    assert learner["curve"][-1][1] < idler["curve"][-1][1] == pytest.approx(np.log(2), abs=0.01)
    assert learner["final_return"] == swept.status("s-1")["mean_return"]
    assert "Did you mean 'entropy'?" in swept.refused("compare", "s-1", "--metric", "Entropi")


def test_compare_in_tensorboard(swept):
    board = swept.spawn("compare", "s-1", "s-2", "--tensorboard", stderr=subprocess.PIPE, text=True)
    url = next(line.split()[1] for line in board.stderr if line.startswith("TensorBoard: "))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    eventually(lambda: {"s-1/.", "s-2/."} <= set(json.load(opener.open(f"{url}data/runs"))))
    board.send_signal(signal.SIGINT)
    assert board.wait(30) == 0
