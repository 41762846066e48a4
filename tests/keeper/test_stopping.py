"""Whatever stands between rlaunch and a trainer, the trainer gets the signal, its terminal and its time."""

import signal

import pytest
from harness import SLEEP, eventually, python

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
    assert "kill" not in cli.run("down").text
    assert {path.stem: path.read_text() for path in cli.folder.glob("*.saved")} == dict.fromkeys(WRAPPERS, "SIGTERM")
    assert not (cli.folder / "never.up").exists()
    for log in (cli.folder / "tee.log", cli.folder / "substitution.log", cli.dir().log("script")):
        assert log.read_text().splitlines()[-1] == "saved"


def test_stop_signal_int_and_a_background_job_that_cannot_get_it(cli):
    cli.write("t.py", TRAINER)
    front = trainer("front", "python t.py front SIGINT SIGTERM | tee log", stop_signal="INT")
    back = trainer("back", "python t.py back SIGINT SIGTERM & wait", stop_signal="INT")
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


def test_a_kill_is_reported_with_its_key(cli):
    deaf = trainer("deaf", "trap '' TERM; touch deaf.up; sleep 600; true")
    cli.up(cli.profile(settings={"supervision": {"stop_timeout": 0.5}}, deaf=deaf, other=SLEEP))
    for text in (cli.run("down").stdout, cli.status()["reason"]):
        assert "had to kill deaf, which did not stop within 0.5 s" in text and "supervision.stop_timeout" in text
    assert "supervision.stop_timeout" in cli.dir().log("deaf").read_text()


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
