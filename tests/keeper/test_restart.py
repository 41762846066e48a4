"""Stopping, editing and starting one process while the others go on."""

import signal

from harness import RLAUNCH, SLEEP, eventually, python

ACTOR = """
import time
try:
    print("actor version {version}", flush=True)
    time.sleep(600)
finally:
    open("saved-{version}", "w").write("yes")
"""


def states(status):
    return {process["name"]: process["state"] for process in status["processes"]}


def test_in_a_pane_an_actor_is_stopped_broken_mended_and_started_while_the_learner_goes_on(cli, pane):
    cli.write("actor.py", ACTOR.format(version=1))
    actor = {"command": "python actor.py", "restart": "on-failure", "ready": {"output": "actor version"}}
    cli.up(cli.profile(learner={"command": SLEEP, "main": True}, actor=actor), mode="tmux")
    learner, terminal = cli.process("learner")["pid"], pane(cli, *RLAUNCH, "attach", "run", "actor", size=(150, 50))
    terminal.shows("actor version 1")
    terminal.type("C-c")
    terminal.shows("actor was stopped. Enter or `rlaunch restart run actor` starts it again.")
    assert cli.read("saved-1") == "yes"

    cli.write("actor.py", "print('actor'\n")
    terminal.type("Up", "Enter")
    terminal.shows("SyntaxError", "exited with status 1. Enter")
    status = cli.until(lambda status: states(status)["actor"] == "failed")
    assert status["state"] == "running" and status["by_name"]["actor"]["held"]

    cli.write("actor.py", ACTOR.format(version=2))
    terminal.type("Enter")
    terminal.shows("actor version 2")
    status = cli.until(lambda status: states(status)["actor"] == "running")
    assert (status["by_name"]["learner"]["pid"], status["by_name"]["actor"]["restarts"]) == (learner, 2)
    assert status["by_name"]["actor"]["cause"] is None
    kept = [path.read_text() for path in sorted(cli.dir().code.rglob("actor.py"))]
    assert sorted(kept) == sorted([ACTOR.format(version=1), "print('actor'\n", ACTOR.format(version=2)])
    assert [version.process for version in cli.dir().manifest().restarts] == ["actor", "actor"]


def test_restart_and_stop_act_on_the_named_processes_only(cli):
    cli.write("actor.py", ACTOR.format(version=1))
    waits = python("import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    actor = {"command": "python actor.py", "count": 2, "ready": {"output": "actor version"}}
    before = cli.up(cli.profile(learner={"command": waits, "main": True}, actor=actor))["processes"]
    assert "Did you mean" in cli.refused("stop", "run", "actor-9") and "rlaunch down" in cli.refused("stop", "run")

    assert cli.run("stop", "run", "actor-1").stdout == "actor-1 is stopped\n" and cli.read("saved-1")
    old = cli.dir().record("actor-1").read().supervisor
    old.signal(signal.SIGKILL)
    eventually(lambda: cli.dir().record("actor-1").read().supervisor != old)
    assert [process["pid"] for process in cli.status()["processes"]] == [before[0]["pid"], before[1]["pid"], None]

    cli.write("actor.py", "import missing_module")
    assert "No module named 'missing_module'" in cli.run("restart", "run", "actor", code=1).stderr
    cli.write("actor.py", ACTOR.format(version=2))
    assert cli.run("restart", "run", "actor").stdout == "actor-0 is running\nactor-1 is running\n"
    assert "actor version 2" in cli.dir().log("actor-1").read_text()
    assert cli.process("learner")["pid"] == before[0]["pid"]

    cli.write("go", "")
    assert cli.json("wait")["state"] == "finished"
    assert "rlaunch resume run" in cli.refused("restart", "run", "actor")


def test_a_process_that_crashes_because_another_was_stopped_waits_too(cli):
    needs = "import os, time\nwhile not os.path.exists('saved-1'): time.sleep(0.05)\nraise ConnectionResetError"
    cli.write("actor.py", "import os, time\ntime.sleep(0.5)\nos.system('rm -f saved-1')" + ACTOR.format(version=1))
    client = {"command": python(needs), "after": ["server"]}
    cli.up(cli.profile(server={"command": "python actor.py", "ready": {"output": "actor"}}, client=client))
    cli.run("stop", "run", "server")
    cli.until(lambda status: status["by_name"]["client"]["held"])
    cli.run("restart", "run", "client", "server")  # in their order: the client would crash again before the server
    assert states(cli.status()) == {"server": "running", "client": "running"}
