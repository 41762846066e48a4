"""Runs that earlier releases stored open whole. Add a folder for each new format, and never change an old one."""

import re
import shutil
import sys

import pytest
from harness import TESTS

from rlaunch.config.stored import stored_profile
from rlaunch.runs import metrics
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


@pytest.fixture
def upgraded(cli):
    """A home and a project as the release of format 1 left them, in the places that their records name."""
    shutil.copytree(STORED / "format-1-home/home", cli.home)
    shutil.copytree(STORED / "format-1-home/project", cli.folder, dirs_exist_ok=True)
    places = {"/lab/home": cli.home, "/lab/project": cli.folder, "/lab/venv/bin/python": sys.executable}
    for path in cli.home.rglob("*.json"):
        path.write_text(re.sub("|".join(places), lambda old: str(places[old[0]]), path.read_text()))
    return cli


@pytest.mark.parametrize(("name", "step"), [("ppo", 2048), ("r2d2", 3008)])
def test_stored_runs_of_the_other_loops_open_compare_and_resume(upgraded, name, step):
    status = upgraded.json("status", name)
    assert (status["state"], status["step"]) == ("finished", step)
    assert upgraded.json("compare", name)["runs"][0]["final_return"] == status["mean_return"] > 5
    resumed = upgraded.run("resume", name, "--steps", step + 512)
    assert f"Resuming from step {step:,}; 0 steps were lost" in resumed.stderr
    assert upgraded.status(name)["state"] == "finished" and upgraded.status(name)["step"] >= step + 512


def test_a_stored_run_of_a_script_opens_compares_and_resumes(upgraded):
    assert [upgraded.json("status", "own")[key] for key in ("state", "step", "mean_return")] == ["finished", 1000, 10]
    assert upgraded.json("compare", "own")["runs"][0]["step"] == 1000
    upgraded.run("resume", "own")
    steps = [row.step for row in metrics.read_all(upgraded.dir("own"))]
    assert steps == list(range(100, 2001, 100)) and upgraded.status("own")["mean_return"] == 10.5
    assert stored_profile(upgraded.dir("own"), with_environ=True).environ == {"GREETING": "hello"}


def test_a_stored_sweep_compares_and_goes_on_with_its_failed_run(upgraded):
    assert [run["state"] for run in upgraded.json("compare", "grid")["runs"]] == ["finished", "failed"]
    result = upgraded.json("sweep", "grid")
    assert [(run["state"], run["step"]) for run in result["runs"]] == [("finished", 1000)] * 2
    assert [group["settings"]["vars.gain"] for group in result["groups"]] == ["1", "2"]
    assert len(upgraded.dir("grid-1").manifest().launches) == 1
