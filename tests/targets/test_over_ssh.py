"""`--host`, and the runs that it leaves remembered, over real ssh."""

import json
import subprocess
import sys

from harness import RLAUNCH, SLEEP, eventually
from ssh_hosts import make_key

# Each would be split, expanded or run by a shell on the way.
AWKWARD = ["two words", "it's", '"$(touch made)"', "`touch made`; *", "a\nb\\", "--host", "~", "ü %s !x"]
TRAIN = """
import json, os, sys
import helper
print(json.dumps({"argv": sys.argv[1:], "helper": helper.VALUE, "files": sorted(os.listdir()),
                  "environ": [os.getenv(name) for name in ("NAMED", "UNNAMED", "SET")]}))
for step in range(1, 4):
    print(f"step {step} return {step * 10}")
"""
PATTERN = r"step (?P<step>\d+) return (?P<value>\d+)"


def printed(host, name):
    lines = host.cli.dir(name).log("job").read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_code_and_named_variables_go_to_the_host_and_results_come_back(cli, lab):
    cli.write("train.py", TRAIN)
    cli.write("helper.py", "VALUE = 'committed'")
    cli.write("settings.toml", "")
    cli.write("level.txt", "")
    cli.write(".env", "TOKEN=tracked-by-mistake")
    cli.write("base.yaml", json.dumps({"send_environ": ["NAMED"], "metrics": {"pattern": PATTERN, "window": 1}}))
    cli.profile(settings={"extend": "./base.yaml"}, job=["python", "train.py", *(f"{{vars.v{i}}}" for i in range(8))])
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "First"]):
        subprocess.run(["git", *words], cwd=cli.folder, check=True)
    cli.write("helper.py", "VALUE = 'edited'")
    cli.write("notes.txt", "untracked, and no source")
    flags = ["own.yaml", "-m", "nohup", "--set=environ.SET=x", *(f"--set=vars.v{i}={v}" for i, v in enumerate(AWKWARD))]

    assert "send_environ names NAMED" in cli.refused("up", *flags, "--host", "lab1")
    cli.env |= {"NAMED": "sent secret", "UNNAMED": "kept secret"}
    assert cli.json("up", *flags, "--host", "lab1", "--name", "far", "--seed", 1)["name"] == "far", "and no greeting"
    assert cli.json("wait", "far")["state"] == "finished" and not cli.dir("far").path.exists()
    (first,) = printed(lab["lab1"], "far")
    assert (first["argv"], first["helper"], first["environ"]) == (AWKWARD, "edited", ["sent secret", None, "x"])
    assert {"level.txt", ".env", "notes.txt", ".git"} & set(first["files"]) == {"level.txt"}
    stored = [path.read_bytes() for path in lab["lab1"].user_home.rglob("*") if path.is_file()]
    assert not any(b"kept secret" in content for content in stored) and not any(lab.folder.rglob("made"))
    assert "step 3 return 30" in cli.run("logs", "far").stdout

    cli.run("up", *flags, "--name", "near", "--seed", 2, env={"UNNAMED": None})
    cli.until(lambda status: status["state"] == "finished", "near")
    copy = cli.json("fetch")[0]
    assert copy["name"] == "lab1:far"
    (setting,) = cli.json("compare")["groups"]
    assert sorted(setting["runs"]) == ["lab1:far", "near"], "the same code and settings pool, wherever they ran"

    cli.write("helper.py", "VALUE = 'later'")
    fetched = [path for path in (cli.home / "hosts").rglob("*") if path.is_file()]
    assert [path.name for path in fetched if b"sent secret" in path.read_bytes()] == ["job.log"], "it printed it"
    cli.run("resume", "far", "--steps", 9, env={"NAMED": "renewed"})
    again = eventually(lambda: printed(lab["lab1"], "far")[1:])[0]
    assert (again["helper"], again["environ"][0]) == ("edited", "renewed")
    lab["lab1"].cli.until(lambda status: status["state"] == "finished", "far")
    assert "Removed 1" in cli.run("clean", "far", stdin="y\n").stdout
    assert [status["name"] for status in cli.json("status")] == ["near"]

    cli.run("up", *flags, "--host", "lab1", "--name", "far")
    assert eventually(lambda: printed(lab["lab1"], "far"))[0]["helper"] == "later"
    cli.write("helper.py", "VALUE = 'mended'")
    cli.run("rerun", "far", "--latest-code", "--name", "again", cwd=cli.home)
    assert eventually(lambda: printed(lab["lab1"], "again"))[0]["helper"] == "mended", "from the folder of its code"
    assert "+VALUE = 'mended'" in cli.json("diff", "near", "again")["files"]["helper.py"]
    assert len(cli.json("compare", "far", "near")["groups"]) == 2, "it is fetched anew, and has other code"
    assert (cli.home / "hosts/lab1/runs/far.1/metrics.jsonl").exists(), "the results of the first `far` are kept"


def test_runs_are_found_without_the_flag_and_a_silent_host_fails_none(cli, lab, pane):
    cli.run("run", "--host", "lab1", "--name", "one", "--", "sh", "-c", "echo here on $HOME; exec sleep 600")
    terminal = pane(cli, *RLAUNCH, "attach", size=(120, 30))
    terminal.shows(f"here on {lab['lab1'].user_home}")
    server = ["tmux", "-S", lab["lab1"].cli.status("one")["tmux_socket"]]
    eventually(lambda: subprocess.run([*server, "list-clients"], capture_output=True).stdout)
    subprocess.run([*server, "detach-client", "-s", "one"], check=True)
    assert terminal.exit_status() == 0

    terminal = pane(cli, *RLAUNCH, "run", "--host", "lab2", "-m", "child", "--", "sh", "-c", "echo up; exec sleep 600")
    terminal.shows("| up", "Ctrl-C saves")
    terminal.type("C-c")
    assert terminal.exit_status() == 0, f"As on this machine. 255 would mean a lost link:\n{terminal.screen()}"
    lab["lab2"].cli.run("clean", "--yes")

    def following():
        return [process for process in lab["lab1"].cli.leftovers(0) if "over-ssh" in process.info["cmdline"]]

    follower = cli.spawn("logs", "one", "-f", stdout=subprocess.PIPE)
    assert b"here on" in follower.stdout.readline() and following()
    follower.kill()
    eventually(lambda: not following())

    said = cli.run("run", "--host", "lab2", "-m", "nohup", "--name", "one", "--", *SLEEP).stderr
    assert "call it lab2:one" in said and "lab1:one, lab2:one" in cli.refused("down", "one")
    lab["lab2"].cli.run("run", "-m", "nohup", "--name", "theirs", "--", *SLEEP)

    lab["lab1"].link.cut()
    lab.configure(patience=1)
    assert cli.json("status", "lab1:one")["state"] == "unreachable"
    assert "lab1 is unreachable" in cli.refused("logs", "lab1:one", code=255)
    lab["lab1"].link.close()
    lab.configure()
    states = {status["name"]: (status["host"], status["state"]) for status in cli.json("status")}
    assert states == {"lab1:one": ("lab1", "unreachable"), "lab2:one": ("lab2", "running")}
    assert "Its runs may be going on" in cli.refused("down", "--all", code=1)
    assert [lab["lab2"].cli.status(name)["state"] for name in ("one", "theirs")] == ["stopped", "running"]
    assert lab["lab1"].cli.status("one")["state"] == "running"
    assert [host["name"] for host in cli.json("hosts", "--forget", "lab1")] == ["lab2"]


def test_doctor_says_what_a_host_lacks(cli, lab):
    def checks(*arguments, code):
        return {check["name"]: check for check in cli.json("doctor", *arguments, code=code)["checks"]}

    (lab.folder / "known_hosts").write_text(f"lab1 {lab['lab1'].public_key}lab2 {make_key(lab.folder / 'other')}")
    assert "Host key verification failed" in checks("--host", "lab2", code=1)["connection"]["detail"]
    assert "cannot name a host" in cli.refused("status", "--host=-oProxyCommand=true")

    lab["lab1"].program.unlink()
    assert "doctor --host lab1" in cli.refused("status", "--host", "lab1", code=1)
    bare = lab["lab1"].user_home / "bare env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    found = checks("--host", "lab1", "--host-python", "~/bare env", code=1)
    assert [found[name]["status"] for name in ("connection", "interpreter", "rlaunch")] == ["ok", "ok", "fail"]
    # The printed command is run as it stands, with a stand-in for pip that notes what it is given.
    stand_in = "import os, sys; open('given', 'w').write(' '.join(sorted(os.listdir(sys.argv[2]))))"
    (next(bare.glob("lib/*/site-packages")) / "pip.py").write_text(stand_in)
    subprocess.run(found["rlaunch"]["fix"], shell=True, env=cli.env, check=True)
    assert "pyproject.toml rlaunch" in (lab["lab1"].user_home / "given").read_text()

    cli.write("train.py", "import not_installed_there")
    found = checks(cli.profile(job=["python", "train.py"]), "--host", "lab1", "--host-python", sys.executable, code=1)
    assert found["rlaunch"]["status"] == found["gpus"]["status"] == "ok"
    (fault,) = (check for check in found.values() if check["status"] == "fail")
    assert fault["fix"].startswith("ssh -t lab1 ") and "not_installed_there" in fault["detail"]
    assert cli.json("status", "--host", "lab1") == [], "the interpreter is remembered"
