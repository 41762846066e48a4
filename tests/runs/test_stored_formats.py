"""Runs that earlier releases stored open whole. Add a folder for each new format, and never change an old one."""

import json
import re
import shutil
import socket
import sys

import pytest
from harness import TESTS

from rlaunch.config.stored import stored_profile
from rlaunch.runs import metrics
from rlaunch.runs.home import tidy_name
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


def unpack(cli, name):
    """A home and a project as a release left them, in the places that their records name."""
    shutil.copytree(STORED / name / "home", cli.home)
    shutil.copytree(STORED / name / "project", cli.folder, dirs_exist_ok=True)
    places = {"/lab/home": cli.home, "/lab/project": cli.folder, "/lab/venv/bin/python": sys.executable}
    places["lab-host"] = host = socket.gethostname()
    places['"HOME": "/lab"'] = json.dumps({key: cli.env[key] for key in ("HOME", "STARTED_BY_TEST")})[1:-1]
    for path in cli.home.rglob("*.json"):
        path.write_text(re.sub("|".join(places), lambda old: str(places[old[0]]), path.read_text()))
    for queue in cli.home.glob("queue/lab-host"):
        queue.rename(queue.with_name(tidy_name(host)))
    return cli


@pytest.fixture
def upgraded(cli):
    return unpack(cli, "format-1-home")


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


def test_runs_and_sweeps_of_the_second_release_open_compare_and_resume(cli):
    unpack(cli, "6bc47f9-home")
    shutil.rmtree(cli.home / "queue")
    cli.run("down", "later", "waiting", "hog", code=None)
    assert [cli.json("status", "own")[key] for key in ("state", "step", "mean_return")] == ["finished", 1000, 5.5]
    assert [run["state"] for run in cli.json("compare", "grid")["runs"]] == ["finished", "failed"]
    assert [run["final_return"] for run in cli.json("sweep", "grid")["runs"]] == [5.5, 11]
    assert max(run["final_return"] for run in cli.json("compare", "search")["runs"]) == pytest.approx(17.57, abs=0.01)
    assert "0 steps were lost" in cli.run("resume", "ppo", "--steps", 2560).stderr
    assert cli.status("ppo")["state"] == "finished" and cli.status("ppo")["step"] >= 2560
    cli.run("resume", "own", "--mode", "child")
    assert [row.step for row in metrics.read_all(cli.dir("own"))] == list(range(100, 2001, 100))
    assert cli.read("told") == "finished\n"
    assert stored_profile(cli.dir("own"), with_environ=True).environ == {"GREETING": "hello"}


def test_a_queue_of_the_second_release_goes_on_and_its_secrets_leave_the_runs(cli):
    unpack(cli, "6bc47f9-home")
    assert cli.json("status", "hog")["state"] == "failed"
    shared = [path for folder in ("runs", "sweeps") for path in (cli.home / folder).rglob("*") if path.is_file()]
    assert not [path for path in shared if re.search(b"dummy-0123456789|hello", path.read_bytes())]
    cli.write("train.py", "raise SystemExit('this edit came after they were queued')")
    cli.run("queue", "--continue")
    assert cli.json("wait", "waiting")["mean_return"] == 5.5
    assert [run["final_return"] for run in cli.json("sweep", "later")["runs"]] == [16.5, 22]
