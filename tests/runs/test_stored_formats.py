"""Runs that earlier releases stored open whole. Add a folder for each new format, and never change an old one."""

import shutil
import sys

import pytest
from harness import TESTS

from rlaunch.runs.records import RUN_FORMAT

STORED = TESTS / "stored"


@pytest.mark.parametrize("version", range(1, RUN_FORMAT + 1))
def test_a_stored_run_is_shown_compared_evaluated_and_resumed(cli, version):
    run = shutil.copytree(STORED / f"format-{version}", cli.folder / "old")
    status = cli.json("status", run)
    assert (status["state"], status["step"], status["seed"]) == ("finished", 2560, 1)
    assert cli.json("compare", run)["runs"][0]["final_return"] == status["mean_return"]
    assert cli.json("eval", run, "--episodes", 2)["step"] == 2560
    resumed = cli.run("resume", run, "--steps", 3072, "--python", sys.executable)
    assert "0 steps were lost" in resumed.stderr and cli.json("status", run)["step"] == 3072
