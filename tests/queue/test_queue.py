"""The queue, as users meet it."""

import signal
import subprocess
import sys

import psutil
from harness import REPOSITORY, eventually

from rlaunch.runs.files import Record
from rlaunch.runs.liveness import Identity

NOHUP = ("--mode", "nohup")
UNTIL_TOLD = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" > mask-$0; until [ -e go ]; do sleep 0.1; done', "{run_name}"]


def runner_of(cli):
    records = (Record(path, Identity).read() for path in cli.home.glob("queue/*/runner.json"))
    return next((runner for runner in records if runner and runner.is_alive()), None)


def reboot(cli):
    """Kill the runner and the shell that would start it again, and lose the line as a damaged disk might."""
    runner = eventually(lambda: (one := runner_of(cli)) and psutil.Process(one.pid).name() != "sh" and one)
    psutil.Process(runner.pid).parent().kill()
    runner.signal(signal.SIGKILL)
    eventually(lambda: not runner.is_alive())
    for line in cli.home.glob("queue/*/line.json"):
        line.write_text("")


def test_a_queued_run_waits_keeps_what_it_was_given_and_outlives_a_reboot(cli):
    cli.run("queue", "--cores", 1)
    cli.run("run", *NOHUP, "--name", "first", "--", *UNTIL_TOLD)
    script = cli.write("project/job.py", "import os\nopen('out', 'a').write('old ' + os.environ['GIVEN'])")
    for name in ("cancelled", "second"):
        queue = ("run", "--queue", *NOHUP, "--name", name, "--", "python", "job.py")
        said = cli.run(*queue, cwd=script.parent, env={"GIVEN": name})
        assert "queued" in said.stdout and f"{name} waits for 1 core (0 free)" in said.stderr
    script.write_text("open('out', 'a').write('new')")
    shown = cli.json("queue")
    assert [(one["name"], one["waits_for"]) for one in shown["waiting"]] == [
        ("cancelled", "1 core (0 free)"),
        ("second", "1 core (0 free)"),
    ]
    assert (shown["free_cores"], [run["name"] for run in shown["live"]]) == (0, ["first"])
    cli.run("down", "cancelled")

    reboot(cli)
    cli.write("go", "")
    assert "second" in (shown := cli.run("queue")).stdout and "--continue" in shown.stderr
    assert cli.status("second")["state"] == "queued"
    cli.run("queue", "--continue")
    assert cli.json("wait", "second")["state"] == "finished"
    assert cli.read("project/out") == "old second" and cli.status("cancelled")["state"] == "stopped"
    assert cli.leftovers(30) == []


KILL_AT_BIRTH = """
import os, sys
if "rlaunch.queue.runner" in sys.orig_argv and not os.path.exists({killed!r}):
    open({killed!r}, "w").close()
    os.kill(os.getpid(), 9)
"""


def test_a_runner_that_is_killed_while_python_starts_is_replaced(cli):
    site = cli.write("site/sitecustomize.py", KILL_AT_BIRTH.format(killed=str(cli.folder / "killed")))
    cli.run("run", "--queue", *NOHUP, "--", "sh", "-c", "echo ran >> out", env={"PYTHONPATH": str(site.parent)})
    assert cli.read("out") == "ran\n" and (cli.folder / "killed").exists()


def test_launches_at_one_instant_take_different_gpus_and_a_resume_chooses_again(driver, cli):
    cli.env["PATH"], idle = driver.path, "4, 0, Default, Disabled"
    driver.show(idle, idle, idle, apps=[(1, 1)])
    launches = [cli.spawn("run", *NOHUP, "--gpus", "auto", "--name", name, "--", *UNTIL_TOLD) for name in "ab"]
    assert [launch.wait() for launch in launches] == [0, 0]
    masks = {name: cli.read(f"mask-{name}").strip() for name in "ab"}
    assert sorted(masks.values()) == ["0", "2"]
    refusal = cli.refused("run", "--gpus", "auto", "--", "true", code=1)
    assert "GPU 1 is used by process 1" in refusal and "--queue" in refusal

    cli.run("down", "a")
    (cli.folder / "mask-a").unlink()
    driver.show(idle, idle, idle, apps=[(1, 1), (masks["a"], 1)])
    assert cli.json("resume", "a", "--queue")["state"] == "queued"
    driver.show(idle, idle, idle, apps=[(masks["a"], 1)])
    assert cli.read("mask-a").strip() == "1"


def test_mixed_runs_each_run_once_within_the_machine_though_the_queue_is_killed(cli):
    command = [sys.executable, REPOSITORY / "benchmarks" / "queueing.py", "--runs", "8", "--kills", "4"]
    done = subprocess.run(command, env=cli.env, capture_output=True, text=True)
    assert done.returncode == 0 and "8 runs, 4 kills: each ran once" in done.stdout, done.stdout + done.stderr
