"""`doctor --session` and `import --session`, on a real tmux session that a Python launcher has started."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import yaml
from harness import eventually

from rlaunch.config.formats.session import _is_secret, without_secrets

pytestmark = pytest.mark.xdist_group("session")
TOKEN, PASSWORD = "9f86d081884c7d659a2feaa0c55ad015", "tiger lily"

NODE = """
import argparse, json, os, pathlib, socket, sys, time
parser = argparse.ArgumentParser()
for flag in ("--job", "--task", "--port", "--password", "--note"):
    parser.add_argument(flag)
given = parser.parse_args()
facts = {"argv": sys.argv, "cwd": os.getcwd(), "prefix": sys.prefix}
facts |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "RATE", "WANDB_API_KEY")}
if given.job == "server":
    link = socket.create_server(("127.0.0.1", int(given.port)), backlog=64)
elif given.job == "worker":
    link = socket.socket()
    link.connect_ex(("127.0.0.1", int(given.port)))
pathlib.Path(os.environ["REPORTS"], f"{given.job}{given.task or ''}").write_text(json.dumps(facts))
os.chdir("/")
time.sleep(600)
"""
TITLED = """
import pathlib, setproctitle, time
setproctitle.setproctitle("my actor")
pathlib.Path("t").write_text("done")
time.sleep(600)
"""
LAUNCHER = """
import json, pathlib, subprocess, sys, time
socket, session, lines = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
def tmux(*words):
    subprocess.run(["tmux", "-f", "/dev/null", "-S", socket, *words], check=True)
for number, (window, line) in enumerate(lines.items()):
    opening = ["new-window", "-t", session + ":"] if number else ["new-session", "-d", "-s", session]
    tmux(*opening, "-n", window, "bash --norc")
    if line:
        tmux("send-keys", "-t", f"{session}:{window}", line, "Enter")
    while window == "server" and not pathlib.Path(f"{session}-reports/server").exists():
        time.sleep(0.05)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def lab(cli, tmp_path):
    venv, tmux_socket = cli.folder / "venv", os.path.join(cli.env["TMUX_TMPDIR"], "theirs")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    cli.write("project/node.py", NODE)
    cli.write("launcher.py", LAUNCHER)
    # On the panes' PATH, `python` is one of no environment.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(os.path.realpath(sys.executable))
    cli.env["PATH"] = f"{tmp_path}/bin:{cli.env['PATH']}"

    def tmux(*words):
        return subprocess.run(["tmux", "-S", tmux_socket, *words], capture_output=True, text=True).stdout

    def launch(session, reporting, **lines):
        reports = cli.write(f"{session}-reports/.keep", "").parent
        lines = {name.replace("_", "-"): line for name, line in lines.items()}
        argv = [sys.executable, "launcher.py", tmux_socket, session, json.dumps(lines)]
        subprocess.run(argv, cwd=cli.folder, env=cli.env | {"REPORTS": str(reports)}, check=True, timeout=60)
        return {name: json.loads(cli.read(f"{session}-reports/{name}")) for name in reporting}

    def close():
        panes = [psutil.Process(int(pid)) for pid in tmux("list-panes", "-a", "-F", "#{pane_pid}").split()]
        programs = [child for pane in panes for child in pane.children(recursive=True)]
        tmux("kill-server")
        psutil.wait_procs(programs, 30)

    yield SimpleNamespace(launch=launch, tmux=tmux, close=close, venv=venv, flags=("--socket", tmux_socket))
    close()


def test_doctor_finds_the_pane_that_died_or_has_another_python_mask_or_port(cli, lab):
    port, wrong = free_port(), free_port()

    def worker(task, activate=True, mask="CUDA_VISIBLE_DEVICES= ", port=port):
        start = f"{mask}python project/node.py --job worker --task {task} --port {port} --password '{PASSWORD}'"
        return ". venv/bin/activate; " * activate + start

    lab.launch(
        "train", [f"worker{task}" for task in range(5)],
        server=f"CUDA_VISIBLE_DEVICES=0 venv/bin/python project/node.py --job server --port {port}",
        w_0=worker(0), w_1=worker(1), w_2=worker(2, activate=False), w_3=worker(3, mask=""), w_4=worker(4, port=wrong),
        w_5="python -c 'import not_installed_here'", log="tail -f /dev/null", spare="",
    )  # fmt: skip
    eventually(
        lambda: "not_installed_here'\n" in lab.tmux("capture-pane", "-p", "-t", "train:w-5").partition("Error")[2]
    )
    before = lab.tmux("list-panes", "-a", "-F", "#{pane_pid} #{window_active}")

    def checks():
        found = cli.json("doctor", "--session", "train", *lab.flags, code=1)["checks"]
        return {check["name"]: check for check in found}

    found = eventually(
        lambda: (now := checks())["pane w-5"]["status"] != "ok" and "tail" in now["pane log"]["detail"] and now
    )
    faults = {name: check["status"] for name, check in found.items() if check["status"] != "ok"}
    assert faults == {"python w-2": "fail", "gpus w-3": "warn", "port w-4": "warn", "pane w-5": "fail"}
    assert found["python w-2"]["fix"].startswith(f"source {lab.venv}/bin/activate")
    assert "No module named" in found["pane w-5"]["detail"] and str(lab.venv) in found["pane w-5"]["detail"]
    assert f"listens on {port}" in found["pane server"]["detail"] and PASSWORD not in str(found)
    assert f"{lab.venv}/bin/python; CUDA_VISIBLE_DEVICES=''; is connected to {port}" in found["pane w-0"]["detail"]
    assert lab.tmux("list-panes", "-a", "-F", "#{pane_pid} #{window_active}") == before

    assert "Did you mean 'train'?" in cli.refused("doctor", "--session", "trai", *lab.flags)
    assert "--socket" in cli.refused("doctor", "--session", "train")


def test_an_imported_session_runs_again_as_it_did_and_holds_no_secret(cli, lab):
    port, names = free_port(), ["server", "worker0", "worker1", "plain"]
    prepare = f". venv/bin/activate; cd project; export WANDB_API_KEY={TOKEN} RATE=3e-4; CUDA_VISIBLE_DEVICES="
    worker = f"{prepare} python node.py --job worker --port {port} --note 'a {{seed}} $b' --task"
    cli.write("titled.py", TITLED)
    cli.env["INHERITED"] = "by every pane, and by the caller"
    were = lab.launch(
        "train", names,
        server=f"{prepare}0 python node.py --job server --port {port} --password '{PASSWORD}' 2>&1 | tee server.log",
        w_0=f"{worker} 0", w_1=f"{worker} 1", plain="python project/node.py --job plain >> plain.log &", spare="",
        titled=f"{sys.executable} titled.py",
    )  # fmt: skip
    cli.read("t")
    told = cli.run("import", "--session", "train", *lab.flags, "-o", "train.yaml").text
    text = cli.read("train.yaml")
    assert not any(secret in told + text for secret in (TOKEN, PASSWORD)) and "TMUX" not in text
    assert "INHERITED" not in text and "has overwritten its command line" in told
    assert "WANDB_API_KEY" in told and "$PASSWORD" in told and "spare" in told
    assert "2>&1 | tee server.log" in text and ">> plain.log" in text
    assert all(process["after"] for name, process in yaml.safe_load(text)["processes"].items() if name[0] == "w")

    lab.close()
    for name in names:
        (cli.folder / "train-reports" / name).unlink()
    cli.up("train.yaml", "--set=tensorboard=false", env={"WANDB_API_KEY": TOKEN, "PASSWORD": PASSWORD})
    for name in names:
        now, was = json.loads(cli.read(f"train-reports/{name}")), were[name]
        assert os.path.basename(now.pop("cwd")) == os.path.basename(was.pop("cwd"))
        assert now == was | {"WANDB_API_KEY": TOKEN}


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("WANDB_API_KEY", TOKEN, True),
        ("--db-password", "cat", True),
        ("logger.token", "Ab3dEf6hIj", True),
        ("DATABASE", "postgres://me:cat@db/runs", True),
        ("", "hf_" + "a" * 30, True),
        ("--obs-key", "image", False),
        ("--max-tokens", "512", False),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("--checkpoint", TOKEN, False),
        ("--num-passes", "3", False),
    ],
)
def test_secrets_are_told_from_settings(name, value, is_secret):
    assert _is_secret(name, value) == is_secret
    assert (value not in without_secrets(f"run {name}={value} now")) == is_secret
