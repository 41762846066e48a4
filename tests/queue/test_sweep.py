"""Sweeps."""

import json
import os
import re
import signal

import pytest
from harness import REPOSITORY, RLAUNCH, SLEEP, eventually, python

from rlaunch.curves.reading import Curves
from rlaunch.runs.files import Record
from rlaunch.runs.liveness import Identity

EXAMPLES = REPOSITORY / "examples"
PATTERN = r"(?P<step>\d+) (?P<value>\d+)"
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
"""


OVERLAP = 'echo $CUDA_VISIBLE_DEVICES >> "$0"; until [ $(wc -l < "$0") = 2 ]; do sleep 0.1; done'


def logger_profile(cli, steps, **process):
    command = python(LOGGER, "{run_dir}/events", "{vars.gain}", str(steps))
    settings = {"vars": {"gain": 1}, "metrics": {"tag": "score", "window": 1, "stall_timeout": 3}, "tensorboard": False}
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
    last_logged = max(path.stat().st_mtime for path in (runs[1].output / "events").iterdir())
    assert last_logged < runs[2].manifest().launches[0].time
    assert [step for step, _ in Curves(runs[1]).sample()] == list(range(1, 16))
    assert ",-2," in cli.run("compare", "own-sweep", "--csv").stdout


def test_a_sweep_gives_each_run_a_gpu_of_its_own(cli):
    cli.run("queue", "--cores", 2)
    profile = cli.profile(job={"command": ["sh", "-c", OVERLAP, str(cli.folder / "masks")], "gpus": 1})
    cli.run("sweep", profile, "--seeds", 2, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert sorted(cli.read("masks").split()) == ["4", "6"]


def test_an_unmodified_stable_baselines3_script_is_swept_and_compared(cli):
    pytest.importorskip("stable_baselines3")
    result = cli.json("sweep", EXAMPLES / "sb3.yaml", "--steps", 1000, "--grid", "vars.lr=7e-4,0", cwd=EXAMPLES.parent)
    assert [(run["step"], run["settings"]) for run in result["runs"]] == [
        (1000, {"vars.lr": lr}) for lr in ("7e-4", "0")
    ]
    assert all(run["final_return"] > 8 for run in result["runs"])


def test_a_command_is_swept_with_the_code_that_it_began_with(cli):
    script = cli.write("job.py", "import sys, os, time\nwhile os.path.exists('pause'): time.sleep(0.1)\n")
    script.write_text(script.read_text() + "open('out', 'a').write(f'old{sys.argv[1:]} ')")
    pause = cli.write("pause", "")
    flags = ["sweep", "--grid", "vars.lr=1e-3,a b", "--parallel", 1, "--label", "x", "--on-end", "cat >> end"]
    command = ["--", "python", "job.py", "{vars.lr}"]
    cli.run(*flags, "--detach", *command)
    script.write_text("open('out', 'a').write('new')")
    eventually(cli.dir("job-sweep-1").keeper.read)
    assert "is going" in cli.refused("clean", "job-sweep", "--yes", code=1)
    assert not cli.dir("job-sweep-2").path.exists()
    pause.unlink()
    assert len(cli.json("sweep", "job-sweep")["runs"]) == 2
    assert cli.read("out") == "old['1e-3'] old['a b'] " and cli.status("job-sweep-2")["labels"] == ["x"]
    assert json.loads(cli.read("end"))["state"] == "finished"
    assert "keeps to the code that it began with" in cli.run(*flags, *command).stderr
    cli.run("clean", "job-sweep", "--yes")
    assert list(cli.home.glob("runs/*")) == list(cli.home.glob("sweeps/*")) == []


def test_the_same_command_starts_anew_once_a_bug_that_failed_every_run_is_fixed(cli):
    cli.write("job.sh", "exit 3")
    command = ["sweep", "--search", "vars.x=choice(a b)", "--trials", 1, "--set", f"metrics.pattern={PATTERN}"]
    command += ["--seed", 7, "--", "sh", "job.sh", "{vars.x}", "{seed}"]
    assert "No trial finished" in cli.refused(*command, code=1)
    cli.write("job.sh", "echo 1 2")
    done = cli.run(*command)
    assert "this is a new sweep" in done.stderr and "Its command: sh job.sh 'a b' 7" in done.stdout


def test_a_rerun_with_the_fix_takes_the_place_of_the_run_that_failed_and_the_lowest_is_best(cli):
    cli.write("job.sh", "[ $1 = 1 ] && exit 3; echo 1 $1")
    flags = [
        "--name",
        "s",
        "--grid",
        "vars.x=1,2",
        "--minimize",
        "--parallel",
        2,
        "--set",
        f"metrics.pattern={PATTERN}",
    ]
    cli.refused("sweep", *flags, "--", "sh", "job.sh", "{vars.x}", code=1)
    cli.write("job.sh", "echo 1 $1")
    cli.run("rerun", "s-1", "--latest-code", "--name", "again", "--queue")
    assert sorted(run["name"] for run in cli.json("sweep", "s")["runs"]) == ["again", "s-2"]
    assert re.search(r"again .*x=1", cli.run("status", "s", env={"COLUMNS": "200"}).stdout)
    assert "Taking again, the run with the lowest return" in cli.run("eval", "s", code=None).stderr


def test_a_sweep_goes_on_after_a_shutdown_but_not_after_down(cli):
    script = "echo $0 >> starts; [ $0 = s-1 ] && exit 1; sleep 600"
    cli.run("sweep", "--name", "s", "--seeds", 4, "--parallel", 1, "--detach", "--", "sh", "-c", script, "{run_name}")
    eventually(lambda: "s-2" in cli.read("starts"))
    assert "no ended run" in cli.run("clean", "--yes").stdout
    queue = cli.home / "queue" / os.listdir(cli.home / "queue")[0]
    for identity in (Record(queue / "runner.json", Identity).require(), cli.dir("s-2").keeper.require().identity):
        identity.signal(signal.SIGTERM)
        eventually(lambda: not identity.is_alive())  # noqa: B023
    cli.run("queue", "--continue")
    eventually(lambda: cli.read("starts").split() == ["s-1", "s-2", "s-2"])
    cli.run("down", "--all")
    assert cli.leftovers(30) == [] and not cli.dir("s-3").path.exists()


def test_each_slurm_job_has_its_own_queue_and_takes_over_the_sweep_of_one_that_died(cli):
    script = ["--", "sh", "-c", "echo $SLURM_JOB_ID >> starts; until [ -e go ]; do sleep 0.1; done"]
    first, second = ({"SLURM_JOB_ID": job} for job in "12")
    cli.run("sweep", "--name", "s", "--detach", *script, env=first)
    cli.read("starts")
    assert cli.json("queue", env=second)["live"] == []
    assert "is in the queue of" in cli.run("resume", "s", env=second).stderr

    (record,) = cli.home.glob("queue/*-job-1/runner.json")
    for identity in (Record(record, Identity).require(), cli.dir("s-1").keeper.require().identity):
        identity.signal(signal.SIGTERM)
        eventually(lambda: not identity.is_alive())  # noqa: B023
    os.utime(record, (0, 0))
    cli.write("go", "")
    cli.run("sweep", "s", env=second)
    assert cli.read("starts").split() == ["1", "2"]


def test_a_damaged_sweep_is_stopped_and_removed_and_harms_no_other(cli):
    for name in "ab":
        cli.run("sweep", "--name", name, "--parallel", 1, "--detach", "--", *SLEEP)
        eventually(cli.dir(f"{name}-1").keeper.read)
    (cli.home / "sweeps/a/sweep.json").write_text("{")
    stopped = cli.run("down", "--all", code=1)
    assert "Stopped b" in stopped.stdout and "sweep.json is damaged" in stopped.stderr
    assert cli.leftovers(30) == []
    cli.run("clean", "--yes")
    assert list(cli.home.glob("runs/*")) == list(cli.home.glob("sweeps/*")) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("python job.py", "a command after `--`"),
        ("--prune -- true", "--prune is for a search"),
        ("--search vars.x=int(1,2) -- true", "Add --trials"),
        ("--mode slurm --gpus auto -- true", "--gpus-per-node"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(cli, arguments, message):
    assert message in cli.refused("sweep", *arguments.split())
