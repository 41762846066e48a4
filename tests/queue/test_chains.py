"""`--after`, and pausing and reordering the queue."""

import os
import signal

import psutil
from harness import eventually

from rlaunch.runs.files import Record
from rlaunch.runs.liveness import Identity

NOHUP = ("--mode", "nohup")


def step(work):
    """It notes its start, and waits until the test lets it go on."""
    return [
        "--",
        "sh",
        "-c",
        f"echo $0 >> starts; until [ -e go-${{0%-*}} ]; do sleep 0.1; done; {work}",
        "{run_name}",
        "{run_dir}",
    ]


def kill_runner(cli):
    def working():
        runner = Record(next(cli.home.glob("queue/*/runner.json"), cli.home), Identity).read()
        return runner and runner.is_alive() and psutil.Process(runner.pid).name() != "sh" and runner

    eventually(working).signal(signal.SIGKILL)


def test_each_step_of_a_chain_runs_once_though_the_runner_is_killed_at_each_link(cli):
    cli.run("run", *NOHUP, "--name", "prepare", *step('echo 10 > "$1/data"'))
    train = step('echo $(($(cat "$2/data") + $3)) > "$1/model"')
    flags = ("--name", "train", "--seeds", 4, "--parallel", 4, "--detach", "--after", "prepare")
    cli.run("sweep", *flags, *train, "{after.run_dir}", "{seed}")
    evaluate = ("sh", "-c", 'echo evaluate >> starts; cat "$0"/*/model > scores', "{after.run_dir}")
    assert (
        "waits for train to finish"
        in cli.run("run", *NOHUP, "--name", "evaluate", "--after", "train", "--", *evaluate).stderr
    )
    for link, starts in (("prepare", 1), ("train", 5)):
        eventually(lambda: len(cli.read("starts").split()) == starts)  # noqa: B023
        for line in cli.home.glob("queue/*/line.json"):  # a reboot may lose it
            line.unlink()
        kill_runner(cli)
        cli.write(f"go-{link}", "")
        kill_runner(cli)
    assert cli.json("wait", "evaluate")["state"] == "finished"
    starts = cli.read("starts").split()
    assert [starts[0], *sorted(starts[1:-1]), starts[-1]] == [
        "prepare",
        *(f"train-{n}" for n in range(1, 5)),
        "evaluate",
    ]
    assert cli.read("scores").split() == ["10", "11", "12", "13"]


def test_a_failure_ends_the_chain_behind_it_and_a_rerun_takes_it_up(cli):
    cli.run("run", *NOHUP, "--name", "a", *step("[ -e fixed ]"))
    cli.run("run", *NOHUP, "--name", "b", "--after", "a", "--", "sh", "-c", "echo b >> starts")
    cli.run("sweep", "--name", "c", "--after", "b", "--detach", "--", "true")
    cli.write("go-a", "")
    assert "b, which it was to follow, failed" in cli.refused("wait", "c", code=1)
    assert "did not start, because a, which it was to follow, failed" in cli.status("b")["reason"]
    assert "rlaunch resume a" in cli.refused("resume", "b", code=1)
    assert cli.read("starts") == "a\n" and not cli.dir("c-1").path.exists()

    os.rename(cli.folder / "go-a", cli.folder / "fixed")
    assert cli.run("rerun", "a", "b").stderr.count("waits for a-rerun to finish") == 1
    cli.write("go-a", "")
    assert cli.json("wait", "b-rerun")["state"] == "finished" and cli.read("starts").split() == ["a", "a-rerun", "b"]


def test_a_paused_queue_is_reordered_and_down_all_starts_nothing_that_waits(cli):
    cli.run("queue", "--pause", "--cores", 1)
    cli.run("sweep", "--name", "s", "--detach", *step("true"))
    for name in "ab":
        cli.run("run", "--queue", *NOHUP, "--name", name, *step("true"))
    shown = cli.json("queue", "--first", "b")
    assert shown["paused"] and [one["name"] for one in shown["waiting"]] == ["b", "s", "a"]
    assert all("--continue" in one["waits_for"] for one in shown["waiting"])
    assert "does not wait" in cli.refused("queue", "--first", "c")
    cli.run("queue", "--continue")
    cli.read("starts")
    cli.run("down", "--all")
    assert cli.leftovers(30) == [] and cli.read("starts") == "b\n"
    assert cli.status("a")["state"] == "stopped" and not cli.dir("s-1").path.exists()
