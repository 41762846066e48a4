"""Whatever stands between rlaunch and a trainer, the trainer gets the signal, its terminal and its time."""

import signal
import subprocess
import sys
import time

import pytest
from harness import SLEEP, eventually, python

from rlaunch.keeper.stopping import Activity
from rlaunch.runs.liveness import Identity

# Prints while it saves, which needs its terminal or pipe, and notes which signals came.
TRAINER = """
import os, signal, sys, time
name, came = sys.argv[1], []
for number in map(signal.Signals.__getitem__, sys.argv[2:] or ["SIGTERM"]):
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, lambda number, _: came.append(signal.Signals(number).name))
open(name + ".up", "w").close()
while not came:
    time.sleep(0.05)
for _ in range(8):
    time.sleep(0.1)
    print("saving", flush=True)
open(name + ".saved", "w").write(" ".join(came))
print("saved", flush=True)
"""
# A second signal would interrupt its save.
FINALLY = """
import sys, time
name = sys.argv[1]
try:
    open(name + ".up", "w").close()
    time.sleep(600)
finally:
    for _ in range(8):
        time.sleep(0.1)
        print("saving", flush=True)
    open(name + ".saved", "w").close()
"""
FORWARDER = """
import os, signal, subprocess, sys, time
name, how, place = sys.argv[1:]
ranks = []
def forward(number, _):
    for rank in ranks:
        rank.send_signal(number)
    if how == "exit":
        os._exit(0)
for number in (signal.SIGINT, signal.SIGTERM)[: 1 + (place == "session")]:
    signal.signal(number, forward)
for one in (name + "-too", name):
    ranks.append(subprocess.Popen([sys.executable, "f.py", one], start_new_session=place == "session"))
    while one != name and not os.path.exists(one + ".up"):
        time.sleep(0.05)
for rank in ranks:
    rank.wait(None if how == "wait" else 600)
"""
SLOW_SAVE = """
import os, time
try:
    open("slow.up", "w").close()
    print("up", flush=True)
    time.sleep(600)
finally:
    with open("model", "wb", buffering=0) as file:
        while not os.path.exists("enough"):
            file.write(b"weights")
            time.sleep(0.05)
    open("slow.saved", "w").write("yes")
"""
WRAPPERS = {
    "direct": "exec python t.py direct",
    "script": "./train.sh",
    "redirect": "python t.py redirect > redirect.log 2>&1; true",
    "tee": "python t.py tee 2>&1 | grep --line-buffered sav | tee tee.log",
    "substitution": "exec > >(tee substitution.log); exec python t.py substitution",
    "background": "python t.py background & wait",
    "loop": "for name in loop never; do python t.py $name; done",
    "session": "setsid --wait python t.py session",
    "launcher": """python -c 'import subprocess; subprocess.run(["python", "t.py", "launcher"])'""",
}


def trainer(name, script, **settings):
    return {"command": ["bash", "-c", script], "ready": {"file": f"{name}.up"}, **settings}


def test_a_trainer_behind_any_wrapper_saves_on_one_signal(cli):
    cli.write("t.py", TRAINER)
    cli.write("train.sh", "#!/bin/bash\npython t.py script\necho done\n").chmod(0o755)
    cli.up(cli.profile(**{name: trainer(name, script) for name, script in WRAPPERS.items()}), mode="tmux")
    assert "kill" not in cli.run("down").stdout
    assert {path.stem: path.read_text() for path in cli.folder.glob("*.saved")} == dict.fromkeys(WRAPPERS, "SIGTERM")
    assert not (cli.folder / "never.up").exists()
    for log in (cli.folder / "tee.log", cli.folder / "substitution.log", cli.dir().log("script")):
        assert log.read_text().splitlines()[-1] == "saved"


def test_stop_signal_int_and_a_background_job_that_cannot_get_it(cli):
    cli.write("t.py", TRAINER)
    front = trainer("front", "python t.py front SIGINT SIGTERM | tee log", stop_signal="INT")
    back = trainer("back", "python -E t.py back SIGINT SIGTERM & wait", stop_signal="INT")
    cli.up(cli.profile(front=front, back=back))
    cli.run("down")
    assert (cli.read("front.saved"), cli.read("back.saved")) == ("SIGINT", "SIGTERM")


def test_ctrl_c_in_child_mode_reaches_each_script_as_the_signal_that_it_saves_on(cli):
    cli.write("t.py", TRAINER)
    processes = {"int": trainer("int", "python t.py int SIGINT; true"), "term": trainer("term", "python t.py term")}
    cli.up(cli.profile(**processes), mode="child")
    cli.foreground.send_signal(signal.SIGINT)
    assert cli.foreground.wait() == 0
    assert (cli.read("int.saved"), cli.read("term.saved")) == ("SIGINT", "SIGTERM")


def test_a_program_keeps_its_children_while_it_saves_and_one_that_waits_for_them_is_not_killed(cli):
    cli.write("t.py", TRAINER)
    needs = """
import signal, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(0.3)
    subprocess.run(["sh", "-c", f"sleep 0.3; echo {child.poll()} > needs.saved"])
    sys.exit()
signal.signal(signal.SIGTERM, save)
open("needs.up", "w").close()
time.sleep(600)
"""
    waits = "import signal, subprocess; signal.signal(15, lambda *_: None); subprocess.run(['python', 't.py', 'waits'])"
    processes = {
        name: {"command": python(code), "ready": {"file": f"{name}.up"}}
        for name, code in {"needs": needs, "waits": waits}.items()
    }
    cli.up(cli.profile(settings={"supervision": {"stop_timeout": 8}}, **processes))
    assert "kill" not in cli.run("down").text
    assert (cli.read("needs.saved"), cli.read("waits.saved")) == ("None\n", "SIGTERM")


def test_a_trainer_saves_though_its_supervisor_is_killed(cli):
    cli.write("t.py", TRAINER)
    cli.up(cli.profile(job=trainer("job", "python t.py job; true", restart="on-failure")))
    cli.dir().record("job").read().supervisor.signal(signal.SIGKILL)
    assert cli.read("job.saved") == "SIGTERM"


def test_a_script_with_no_handler_runs_its_finally_once_behind_any_wrapper(cli):
    cli.write("f.py", FINALLY)
    cli.write("forward.py", FORWARDER)
    scripts = {
        "plain": "exec python f.py plain",
        "piped": "python f.py piped | tee log; python f.py never",
        "behind": "python f.py behind & wait",
        "trapped": "trap 'kill -INT $!; wait' TERM INT; python f.py trapped & wait",
        "uv": "exec uv run --offline --no-project --no-cache --python {python} f.py uv",
        "timeout": "timeout 600 python f.py timeout",
        "run": """exec python -c 'import subprocess; subprocess.run(["python", "f.py", "run"])'""",
        "captured": """exec python -c 'import subprocess as s; s.check_output(["python", "f.py", "captured"])'""",
        "leaves": "exec python forward.py leaves exit session",
        "waits": "exec python forward.py waits wait group",
        "polls": "exec python forward.py polls poll group",
        "sessions": "exec python forward.py sessions poll session",
    }
    cli.up(cli.profile(**{name: trainer(name, script) for name, script in scripts.items()}))
    assert "kill" not in cli.run("down").stdout
    forwarded = {f"{name}-too" for name in ("leaves", "waits", "polls", "sessions")}
    assert {path.stem for path in cli.folder.glob("*.saved")} == scripts.keys() | forwarded
    assert not (cli.folder / "never.up").exists()


def test_torchruns_ranks_each_save_on_one_signal(cli):
    """The second rank exits at once. Had it been signalled behind torchrun's back, torchrun would end the first."""
    code = "import os, sys\nsys.argv[1:] = ['rank' + os.environ['RANK']]\n"
    cli.write("f.py", code + FINALLY.replace("range(8)", "range(15 if name == 'rank0' else 0)"))
    cli.up(cli.profile(job=trainer("rank0", "python -m torch.distributed.run --standalone --nproc-per-node 2 f.py")))
    eventually((cli.folder / "rank1.up").exists)
    assert "kill" not in cli.run("down").stdout
    assert {path.stem for path in cli.folder.glob("*.saved")} == {"rank0", "rank1"}


def test_a_save_outlasts_the_timeout_while_a_process_that_ignores_the_signal_is_killed_and_reported(cli):
    logs = "import signal, time\nfor n in (2, 15): signal.signal(n, lambda *_: None)\nlog = open('logs.up', 'w')\n"
    logs += "while True: print('step', file=log, flush=True); time.sleep(0.1)"
    processes = {
        "deaf": trainer("deaf", "trap '' TERM INT; touch deaf.up; sleep 600; true"),
        "logs": {"command": python(logs), "ready": {"file": "logs.up"}},
        "slow": {"command": python(SLOW_SAVE), "ready": {"file": "slow.up"}},
    }
    full = SLOW_SAVE.replace("slow.up", "full.up").replace("finally:", "finally:\n    raise OSError('no space')")
    processes["full"] = {"command": python(full), "ready": {"file": "full.up"}}
    cli.up(cli.profile(settings={"supervision": {"stop_timeout": 1}}, other=SLEEP, **processes))
    down = cli.spawn("down", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    status = cli.until(lambda status: status["killed"] == ["deaf", "logs"] and status["by_name"]["slow"]["activity"])
    assert status["by_name"]["slow"]["activity"] == f"is writing {cli.folder / 'model'}"
    assert any("slow is writing" in line for line in down.stdout)  # into a pipe, it says so only every few seconds
    cli.write("enough", "")
    said = down.stdout.read()
    assert down.wait() == 1 and cli.read("slow.saved")
    for text in (said, cli.json("wait", code=1)["reason"]):
        assert "had to kill deaf, logs, which did not stop within 1 s" in text and "supervision.stop_timeout" in text
        assert "As it stopped, full raised OSError: no space" in text
    assert "supervision.stop_timeout" in cli.dir().log("deaf").read_text()


def test_an_upload_counts_as_work_and_a_sleep_does_not():
    sends = "import socket, time\nserver = socket.create_server(('127.0.0.1', 0))\n"
    sends += "link = socket.create_connection(server.getsockname())\nprint(flush=True)\n"
    sends += "while True: link.send(b'x'); time.sleep(0.05)"
    for code, is_work in ((sends, True), ("import time\nprint(flush=True)\nwhile True: time.sleep(0.05)", False)):
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            activity = Activity(family := [Identity.of(child.pid)])
            for _ in range(3):
                time.sleep(0.3)
                activity.sample(family)
            child.kill()
        assert (activity.computed_at > 0) == is_work


def test_timeout_force_and_a_second_ctrl_c_cut_a_save_short_and_say_so(cli):
    profile = cli.profile(slow={"command": python(SLOW_SAVE), "ready": {"output": "up"}})
    for name, mode in {"timeout": "nohup", "force": "nohup", "twice": "child"}.items():
        cli.up(profile, name=name, mode=mode)
    assert "not both" in cli.refused("down", "force", "--force", "--timeout", 1)
    assert "kill slow, which did not stop within 0.5 s" in cli.run("down", "timeout", "--timeout", 0.5, code=1).stdout

    patient = cli.spawn("down", "force")
    cli.foreground.send_signal(signal.SIGINT)
    for name in ("force", "twice"):
        cli.until(lambda status: status["by_name"]["slow"]["activity"], name)
    assert "had to kill slow" in cli.run("down", "force", "--force", code=1).stdout and patient.wait() == 1
    cli.foreground.send_signal(signal.SIGINT)
    assert cli.foreground.wait() == 1 and cli.status("twice")["killed"] == ["slow"]
    assert not (cli.folder / "slow.saved").exists()


def test_a_signal_at_any_moment_of_the_start_leaves_no_run_going(cli):
    profile = cli.profile(job=SLEEP)
    for name, mode in {"lock": "child", "record": "child", "detached": "nohup"}.items():
        command, run = cli.spawn("up", profile, "--name", name, "--mode", mode), cli.dir(name)
        while not (run.keeper.path if name == "record" else run.keeper_lock).exists():
            assert command.poll() is None
            time.sleep(0.002)
        command.terminate()
        assert command.wait() == (0 if mode == "child" else 143)
        assert (cli.status(name)["state"], cli.status(name)["cause"]) == ("stopped", "user")
    assert cli.leftovers() == []


def test_a_time_limit_saves_and_stops_though_the_keeper_is_replaced(cli):
    cli.write("t.py", TRAINER)
    cli.up(cli.profile(job=trainer("job", "python t.py job")), "--time-limit", "1h")
    run = cli.dir()
    keeper = run.keeper.read()
    keeper.identity.signal(signal.SIGSTOP)
    keeper.seconds = 3599.5
    run.keeper.write(keeper)
    keeper.identity.signal(signal.SIGKILL)
    final = cli.json("wait")
    assert (final["state"], final["cause"], cli.read("job.saved")) == ("stopped", "time-limit", "SIGTERM")


def test_the_terminal_is_the_supervisors_and_serves_every_restart(cli):
    code = "import os; open('/dev/tty').close()\n"
    code += "print(os.getsid(0), os.tcgetpgrp(0) == os.getpid(), file=open('seen', 'a'))"
    cli.up(cli.profile(job={"command": python(code), "restart": "always"}))
    lines = eventually(lambda: len(lines := cli.read("seen").splitlines()) > 1 and lines)
    assert set(lines[:2]) == {f"{cli.dir().record('job').read().supervisor.pid} True"}


@pytest.mark.parametrize("damage", ["", "[" * 100_000, '{"format": 1}'], ids=["empty", "nested", "partial"])
def test_down_all_stops_every_run_even_a_damaged_one(cli, damage):
    for name in ("a", "b"):
        cli.up(cli.profile(job=SLEEP), name=name)
    cli.dir("a").manifest_file.path.write_text(damage)
    assert "damaged" in cli.refused("down", "--all", code=1)
    assert cli.status("b")["state"] == "stopped" and cli.leftovers() == []


def test_an_independent_failure_waits_for_the_others_and_is_reported(cli):
    slow = {"command": ["sh", "-c", "until [ -e go ]; do sleep 0.1; done; touch done"], "independent": True}
    cli.up(cli.profile(bad={"command": "false", "independent": True}, slow=slow))
    assert cli.until(lambda status: status["by_name"]["bad"]["state"] == "failed")["state"] == "running"
    cli.write("go", "")
    assert cli.json("wait", code=1)["reason"] == "bad exited with status 1" and (cli.folder / "done").exists()
