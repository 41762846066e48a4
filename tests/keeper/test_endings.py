"""When a run of own scripts works, and when it has finished."""

import os
import subprocess

import pytest
from harness import SLEEP, eventually, is_running, python

AWAITS_GO = "import os, sys, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
LEARNER = """
import os, socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
server.accept()[0].recv(1)
os._exit(0)
"""
CONNECTS = "import socket, sys\nlink = socket.create_connection(('127.0.0.1', int(sys.argv[1])))\n" + AWAITS_GO


def test_trainers_that_a_script_leaves_in_the_background_are_the_run(cli):
    cli.write("t.py", AWAITS_GO + "open(sys.argv[1], 'w').write('yes'); sys.exit(int(sys.argv[2]))")
    users = ["tmux", "-f", os.devnull]  # a server of the user's, which the script would otherwise use
    subprocess.run([*users, "new", "-d", *SLEEP], env=cli.env, check=True)
    scripts = {
        "nohup": "tail -f /dev/null & echo $! > service; nohup python t.py nohup 0 > log 2>&1 &",
        "tmux": "tmux new -d '{python} t.py tmux 0; exec sh'",
        "crash": "uv run --offline --no-project --no-cache --python {python} t.py good 0 & python t.py bad 3 &",
    }
    for name, script in scripts.items():
        cli.up(cli.profile(job=["bash", "-c", script]), name=name)
        status = cli.until(lambda status: "t.py" in (status["by_name"]["job"]["activity"] or ""), name)
        assert status["state"] == "running" and is_running(status["by_name"]["job"]["pid"])
    cli.write("go", "")
    assert [cli.json("wait", name)["state"] for name in ("nohup", "tmux")] == ["finished"] * 2
    assert cli.json("wait", "crash", code=1)["reason"] == "job left t.py in the background, which exited with status 3"
    subprocess.run([*users, "kill-server"], env=cli.env, check=True)
    assert all(cli.read(name) for name in ("nohup", "tmux", "good")) and cli.leftovers() == []


def test_a_crash_behind_a_bare_wait_fails_the_run_and_one_that_the_script_handles_does_not(cli):
    cli.write("bad.py", "raise ValueError('no data')")
    for name, script in {
        "hidden": "python bad.py > log 2>&1 & true & wait",
        "handled": "python bad.py || true",
    }.items():
        cli.run("run", "--name", name, "--mode", "child", "--", "bash", "-c", script, code=int(name == "hidden"))
    assert cli.status("hidden")["reason"] == "main ran bad.py in the background, which raised ValueError: no data"


@pytest.mark.parametrize(
    ("ending", "state"),
    [("link.close(); time.sleep(0.2); sys.exit(3)", "failed"), ("while True: link.sendall(b'x')", "finished")],
    ids=["the actor crashes first", "the actor only loses its learner"],
)
def test_a_learner_that_exits_with_0_has_finished_unless_its_actor_crashed(cli, ending, state):
    learner = {"command": python(LEARNER, "{port.l}"), "main": True, "ready": {"output": "listening"}}
    cli.up(cli.profile(learner=learner, actor={"command": python(CONNECTS + ending, "{port.l}"), "after": ["learner"]}))
    cli.write("go", "")
    final = cli.json("wait", code=int(state == "failed"))
    expected = {"failed": ["failed", "crash", "failed"], "finished": ["finished", "done", "stopped"]}
    assert [final["state"], final["cause"], final["processes"][1]["state"]] == expected[state]


def test_readiness_and_health_by_request_and_by_command(cli):
    url = "http://127.0.0.1:{port.web}/flag"
    web = {
        "command": "python -m http.server -b 127.0.0.1 {port.web}",
        "ready": {"http": url},
        "health": {"http": url, "every": 0.3},
        "restart": "on-failure",
    }
    check = {"command": "test -e well"}
    job = {"command": SLEEP, "after": ["web"], "ready": check, "health": check | {"every": 0.1}}
    up = cli.spawn("up", cli.profile(web=web, job=job), "--name", "run", env={"http_proxy": "http://127.0.0.1:1"})
    eventually(lambda: cli.dir().log("web").exists() and "404" in cli.dir().log("web").read_text())
    assert [process["state"] for process in cli.status()["processes"]] == ["starting", "waiting"]
    flag = cli.write("flag", "")
    cli.until(lambda status: [process["state"] for process in status["processes"]] == ["running", "starting"])
    well = cli.write("well", "")
    assert up.wait() == 0

    old = cli.process("web")["pid"]
    flag.unlink()
    cli.until(lambda status: status["state"] == "stalled")
    assert "did not answer at http" in cli.until(lambda s: s["by_name"]["web"]["cause"])["by_name"]["web"]["cause"]
    flag.touch()
    cli.until_restarted("web", old)
    well.unlink()
    assert cli.json("wait", code=1)["reason"] == "job did not pass `test -e well` 5 times in a row (health)"


def test_up_does_not_wait_for_the_end_of_a_long_first_step(cli):
    cli.up(
        cli.profile(
            train={"command": python(AWAITS_GO), "ready": {"exit": True}}, test={"command": "true", "after": ["train"]}
        )
    )
    assert [process["state"] for process in cli.status()["processes"]] == ["running", "waiting"]
    cli.write("go", "")
    assert cli.json("wait")["state"] == "finished"
