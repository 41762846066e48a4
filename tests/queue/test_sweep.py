"""Sweeps."""

import pytest
from harness import REPOSITORY, RLAUNCH, eventually, python

from rlaunch.runs import metrics

EXAMPLES = REPOSITORY / "examples"
# Logs a return of `gain` times the step, and waits from step 4 on while a file `pause<gain>` exists.
LOGGER = """
import os, sys, time
from tensorboard.summary import Writer
writer = Writer(sys.argv[1])
for step in range(1, int(sys.argv[3]) + 1):
    while step > 3 and os.path.exists("pause" + sys.argv[2]):
        time.sleep(0.1)
    writer.add_scalar("score", float(sys.argv[2]) * step, step)
    writer.flush()
    time.sleep(0.1)
"""


def logger_profile(cli, steps, **process):
    command = python(LOGGER, "{run_dir}/events", "{vars.gain}", str(steps))
    settings = {"vars": {"gain": 1}, "metrics": {"tag": "score", "stall_timeout": 3}, "tensorboard": False}
    return cli.profile(settings=settings, job={"command": command, **process})


def test_a_sweep_keeps_to_its_cores_outlives_its_terminal_and_continues(cli, pane):
    command = ["sweep", logger_profile(cli, 15), "--grid", "vars.gain=1,-2,3", "--cpus", "0"]
    pause = cli.write("pause-2", "")
    terminal = pane(cli, *RLAUNCH, *command)
    terminal.shows("own-sweep has 3 runs")
    terminal.close()
    eventually(cli.dir("own-sweep-2").progress.read)
    cli.run("sweep", "own-sweep", "--stop")
    assert [run["state"] for run in cli.json("status")] == ["finished", "stopped"]
    pause.unlink()

    result = cli.json(*command)
    assert [run["final_return"] for run in result["runs"]] == [15, -30, 45]
    runs = [cli.dir(f"own-sweep-{number}") for number in (1, 2, 3)]
    assert [len(run.manifest().launches) for run in runs] == [1, 2, 1]
    assert runs[1].outcome.read().time < runs[2].manifest().launches[0].time
    assert [row.step for row in metrics.read_all(runs[1])] == list(range(1, 16))
    assert ",'-2" in cli.run("compare", "own-sweep", "--csv").stdout


def test_a_sweep_gives_each_run_a_gpu_of_its_own(cli):
    profile = cli.profile(job={"command": ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES >> masks; sleep 2"], "gpus": 1})
    cli.run("sweep", profile, "--seeds", 2, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert sorted(cli.read("masks").split()) == ["4", "6"]


def test_an_unmodified_stable_baselines3_script_is_swept_and_compared(cli):
    pytest.importorskip("stable_baselines3")
    result = cli.json("sweep", EXAMPLES / "sb3.yaml", "--steps", 1000, "--grid", "vars.lr=7e-4,0", cwd=EXAMPLES.parent)
    assert [(run["step"], run["settings"]) for run in result["runs"]] == [
        (1000, {"vars.lr": lr}) for lr in ("7e-4", "0")
    ]
    assert all(run["final_return"] > 8 for run in result["runs"])
