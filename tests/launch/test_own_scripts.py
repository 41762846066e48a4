"""Launching users' own scripts."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from harness import RLAUNCH, SLEEP, python

from rlaunch.config import document
from rlaunch.config.load import bind_profile
from rlaunch.curves.discovery import without_hook
from rlaunch.launch import start

REPORT = """
import json, os, sys, time
facts = dict(executable=sys.executable, prefix=sys.prefix, environ=dict(os.environ), argv=sys.argv[1:],
             cwd=os.getcwd(), cores=sorted(os.sched_getaffinity(0)), tty=sys.stdin.isatty())
open("draft-%d" % os.getpid(), "w").write(json.dumps(facts))
os.rename("draft-%d" % os.getpid(), os.environ["RLAUNCH_PROCESS"] + ".json")
time.sleep(600)
"""
SERVER = """
import socket, sys, time
time.sleep(1)
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
for _ in range(int(sys.argv[2])):
    print("hello from", server.accept()[0].recv(99).decode(), flush=True)
time.sleep(600)
"""
CLIENT = """
import socket, sys, time
socket.create_connection(("127.0.0.1", int(sys.argv[1]))).send(sys.argv[2].encode())
time.sleep(600)
"""


def report(cli, name="probe"):
    return json.loads(cli.read(f"{name}.json"))


@pytest.fixture(scope="session")
def bare_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venvs") / "my venv é"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder


def test_actors_start_after_their_learner_listens(cli, mode):
    profile = cli.profile(
        settings={"workers": 3},
        learner={"command": python(SERVER, "{port.learner}", "{workers}"), "ready": {"port": "learner"}},
        actor={"command": python(CLIENT, "{port.learner}", "{index}"), "count": "{workers}", "after": ["learner"]},
    )
    status = cli.up(profile, mode=mode)
    assert [p["name"] for p in status["processes"]] == ["learner", "actor-0", "actor-1", "actor-2"]
    assert {p["state"] for p in status["processes"]} == {"running"}
    cli.run("down")
    lines = cli.run("logs", "run", "learner").stdout.splitlines()
    assert sorted(line for line in lines if "hello" in line) == [f"hello from {i}" for i in range(3)]
    assert cli.json("status", "run")["state"] == "stopped"
    assert cli.leftovers() == []


@pytest.mark.parametrize("mask", [None, "", "3,GPU-abc"])
def test_a_process_gets_the_active_venv_and_the_callers_environment(cli, mode, mask, bare_venv):
    home = cli.write("fake-home/.bashrc", "export PYTHONPATH=wrong CUDA_VISIBLE_DEVICES=9").parent
    cli.write("fake-home/.tmux.conf", "set -g destroy-unattached on\nsetenv -g PYTHONPATH wrong")
    env = {"CUDA_VISIBLE_DEVICES": mask, "LD_LIBRARY_PATH": "/my/lib", "PYTHONPATH": "/my/code", "HOME": str(home)}
    env |= {"VIRTUAL_ENV": str(bare_venv), "ODD": "a 'b' #(c);\n$d"}
    cli.up(cli.profile(probe=python(REPORT)), mode=mode, env=env)
    facts = report(cli)
    assert facts["executable"] == str(bare_venv / "bin/python")
    assert {name: without_hook(facts["environ"]).get(name) for name in env} == env
    assert facts["environ"]["PATH"].startswith(f"{bare_venv}/bin:")
    assert facts["cwd"] == str(cli.folder) and facts["tty"]


def test_an_earlier_tmux_server_neither_leaks_in_nor_is_touched(cli):
    theirs = cli.env | {"CUDA_VISIBLE_DEVICES": "7", "STALE": "1"}
    subprocess.run(["tmux", "-f", os.devnull, "new", "-d", "-s", "run", *SLEEP], env=theirs, check=True)
    try:
        cli.up(cli.profile(probe=python(REPORT)), mode="tmux")
        assert not {"CUDA_VISIBLE_DEVICES", "STALE"} & report(cli)["environ"].keys()
        cli.run("down")
        assert subprocess.run(["tmux", "has-session", "-t", "=run"], env=theirs).returncode == 0
    finally:
        subprocess.run(["tmux", "kill-server"], env=theirs)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_real_conda_environment(cli, tmp_path, bare_venv):
    prefix = tmp_path / "conda"
    create = ["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", "python=3.10", "--no-rc"]
    subprocess.run(create, check=True, capture_output=True)
    profile = cli.profile(probe=python(REPORT), picked={"command": "python3 -V"})
    activated = ["micromamba", "run", "-p", prefix, *RLAUNCH, "up", profile, "--name", "run"]
    subprocess.run(activated, env=cli.env, cwd=cli.folder, check=True, stdout=subprocess.DEVNULL)
    assert report(cli)["executable"] == str(prefix / "bin/python")
    assert "Python 3.10" in cli.run("logs", "run", "picked").stdout
    (cli.folder / "probe.json").unlink()
    cli.up(profile, "--python", prefix, name="second", env={"VIRTUAL_ENV": str(bare_venv)})
    environ = report(cli)["environ"]
    assert environ["CONDA_PREFIX"] == str(prefix) and "VIRTUAL_ENV" not in environ


def test_users_text_stays_text(cli, mode):
    folder = cli.folder / "a b 'c' é #(touch hacked) [red];"
    folder.mkdir()
    words = ["#(touch hacked)", "x;", "$HOME", '{"a": {"b": 1}}', "{unknown}", "[bold]", "${index}", "no", "1.10"]
    profile = cli.profile(probe=python(REPORT, *words, "{run_dir}"))
    cli.folder = folder
    cli.up(profile, "--log-dir", folder, mode=mode)
    assert report(cli)["argv"] == [*words, str(folder / "run" / "output")]
    assert str(folder) in cli.run("status", "run").stdout
    assert not list(folder.parent.rglob("hacked"))


def test_gpus_are_counted_within_the_visible_set_and_cores_are_pinned(cli):
    core = max(os.sched_getaffinity(0))
    profile = cli.profile(
        learner={"command": python(REPORT), "gpus": 1, "count": 3},
        actor={"command": python(REPORT), "gpus": 0},
        other={"command": python(REPORT), "environ": {"GONE": None, "OWN": "{run_name}"}},
    )
    cli.up(profile, "--gpus", "0,2", "--cpus", core, env={"CUDA_VISIBLE_DEVICES": "5,6,GPU-abc", "GONE": "1"})
    names = ["learner-0", "learner-1", "learner-2", "actor", "other"]
    masks = [report(cli, name)["environ"]["CUDA_VISIBLE_DEVICES"] for name in names]
    assert masks == ["5", "GPU-abc", "5", "", "5,GPU-abc"]
    other = report(cli, "other")
    assert other["cores"] == [core] and other["environ"]["OMP_NUM_THREADS"] == "1"
    assert other["environ"]["OWN"] == "run" and "GONE" not in other["environ"]


def test_each_replica_has_its_own_port_and_gpu_and_a_process_its_own_interpreter(tmp_path, monkeypatch, bare_venv):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path))
    replica = {
        "command": "python -m pkg.train {port.s-{index}} {gpus} {vars.off} --tag {vars.off}",
        "count": 2,
        "gpus": 1,
    }
    replica |= {"ready": {"port": "s-{index}"}, "health": {"http": "http://localhost:{port.s-{index}}"}}
    processes = {
        "s": replica | {"environ": {"EGL": ["$CUDA_VISIBLE_DEVICES"]}},
        "named": {"command": "python {port.s-1} {python}", "python": str(bare_venv)},
        "found": {"command": [str(bare_venv / "bin/python3")]},
        "wrapped": {"command": "uv run a.py"},
    }
    profile = bind_profile([document.from_value({"processes": processes, "vars": {"off": ""}}, "test")], [])
    environ = {"PATH": os.defpath, "CUDA_VISIBLE_DEVICES": "4,7"}
    planned = start.up(start.Request(profile, "p", mode="nohup", environ=environ, cwd=str(tmp_path)), dry_run=True)
    first, second, named, found, wrapped = planned.processes
    ports = [str(planned.manifest.ports[name]) for name in ("s-0", "s-1")]
    assert [first.argv[3:], second.argv[3:]] == [[ports[0], "4", "--tag", ""], [ports[1], "7", "--tag", ""]]
    assert ports[0] != ports[1] == str(second.ready.port) and second.health.http.endswith(ports[1])
    assert (first.env["EGL"], second.env["EGL"], planned.manifest.task) == ("4", "7", "pkg.train")
    assert named.argv == [str(bare_venv / "bin/python"), ports[1], str(bare_venv / "bin/python")]
    for process in (named, found):
        assert (process.env["VIRTUAL_ENV"], process.env["PATH"]) == (str(bare_venv), f"{bare_venv}/bin:{os.defpath}")
    assert "VIRTUAL_ENV" not in wrapped.env


def test_a_death_on_the_way_up_shows_its_error_and_stops_the_rest(cli, mode):
    profile = cli.profile(steady=SLEEP, broken=python("import no_such_package"))
    failure = cli.run("up", profile, "--mode", mode, code=1).stderr
    assert "broken exited with status 1" in failure and "No module named 'no_such_package'" in failure
    assert cli.leftovers() == []
    cli.run("wait", "own", code=1)


def test_a_missing_program_is_named(cli):
    failure = cli.refused("up", cli.profile(typo="pyhton train.py"), "--mode", "nohup", code=1)
    assert "typo could not start" in failure and "pyhton" in failure


def test_readiness_by_exit_output_and_file(cli):
    step = "import sys, time; time.sleep(0.6); open('order', 'a').write(sys.argv[1]); "
    profile = cli.profile(
        last={"command": python("open('order', 'a').write('d')"), "after": ["filed"], "main": True},
        filed={
            "command": python(step + "open('f', 'w'); time.sleep(99)", "c"),
            "after": ["loud"],
            "ready": {"file": "f"},
        },
        loud={
            "command": python(step + "print('go'); time.sleep(99)", "b"),
            "after": ["first"],
            "ready": {"output": "go"},
        },
        first={"command": python(step, "a"), "ready": {"exit": True}},
    )
    assert cli.json("up", profile, "--mode", "child")["state"] == "finished"
    assert cli.read("order") == "abcd"


def test_a_process_that_never_becomes_ready_fails_the_start(cli):
    profile = cli.profile(
        mute={"command": python("import time; time.sleep(99)", "{port.a}"), "ready": {"port": "a", "timeout": 1}}
    )
    assert "did not listen on port" in cli.refused("up", profile, "--mode", "nohup", code=1)


def test_a_run_finishes_when_its_processes_do(cli, mode):
    cli.up(cli.profile(job=python("import time; time.sleep(1); print('done')")), mode=mode)
    final = cli.json("wait", "run")
    assert (final["state"], final["processes"][0]["exit_code"]) == ("finished", 0)
    assert cli.leftovers() == []


def test_simultaneous_ups_in_two_homes_get_their_own_runs_and_ports(cli, tmp_path):
    profile = cli.profile(server={"command": python(SERVER, "{port.tb}", "0"), "ready": {"port": "tb"}})
    other_home = {"RLAUNCH_HOME": str(tmp_path / "other")}
    ups = [cli.spawn("up", profile, env=env) for env in (None, None, None, other_home)]
    assert [up.wait() for up in ups] == [0] * 4
    assert [run["name"] for run in cli.json("status")] == ["own", "own-2", "own-3"]
    assert "own, own-2, own-3" in cli.refused("down")
    cli.run("down", "--all")
    assert [run["state"] for run in cli.json("status", env=other_home)] == ["running"]
    cli.run("down", env=other_home)


def test_a_name_is_never_reused(cli):
    profile = cli.profile(job=SLEEP)
    ups = [cli.spawn("up", profile, "--name", "same", "--mode", "nohup") for _ in range(2)]
    assert sorted(up.wait() for up in ups) == [0, 2]
    assert "is taken" in cli.refused("up", profile, "--name", "same", "--log-dir", "elsewhere")


def test_a_taken_port_is_reported_and_its_holder_left_alone(cli):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        profile = cli.profile(settings={"ports": {"a": holder.getsockname()[1]}}, job=["echo", "{port.a}"])
        assert f"pid {os.getpid()}" in cli.refused("up", profile, code=1)
        checks = cli.json("doctor", profile, code=1)["checks"]
        assert [check["name"] for check in checks if check["status"] == "fail"] == ["port a"]
    assert cli.json("status") == []


def test_without_tmux_or_htop_the_run_starts_and_says_so(cli):
    tools = cli.write("tools/keep", "").parent
    (tools / "sleep").symlink_to(shutil.which("sleep"))
    profile = cli.profile(settings={"htop": True}, job=SLEEP)
    said = cli.run("up", profile, env={"PATH": str(tools)}).stderr
    assert sum("tmux" in line for line in said.splitlines()) == 1 and cli.status("own")["mode"] == "nohup"
    (tools / "tmux").symlink_to(shutil.which("tmux"))
    said = cli.run("up", profile, env={"PATH": str(tools)}).stderr
    assert sum("htop" in line for line in said.splitlines()) == 1 and cli.status("own-2")["mode"] == "tmux"


def test_tmux_mode_in_the_c_locale(cli):
    assert cli.up(cli.profile(job=SLEEP), mode="tmux", env={"LC_ALL": "C", "LANG": None})["state"] == "running"


def test_a_dry_run_starts_and_stores_nothing(cli):
    done = cli.run("up", "pong-feudal", "--workers", "8", "--cpus", min(os.sched_getaffinity(0)), "--dry-run")
    assert "worker-7" in done.stdout and "8 workers share 1 core" in done.stderr
    assert not cli.home.exists()
