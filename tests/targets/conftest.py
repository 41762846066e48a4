import os
import shutil

import pytest
from ssh_hosts import lab as lab

from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import Launch, Manifest
from rlaunch.runs.rundir import RunDir
from rlaunch.targets import requests
from rlaunch.targets.hosts import Host

# As sshd does, it hands the command to a login shell in the user's home. That shell first reads `profile`.
SSH = """#!/bin/sh
case $1 in -G) echo "hostname far"; echo "controlpath none"; exit;; esac
while [ "$1" != -- ]; do shift; done; shift 2
cd {home} && . ./profile && HOME={home} exec "${{LOGIN_SHELL:-sh}}" -c "$*"
"""
# It keeps the last request that it got, and gives the answer that a test has laid ready.
RLAUNCH = """#!/bin/sh
if [ "$2" ]; then printf %s "$2" > call; else cat > request; cat answer; fi
"""


class FarMachine:
    """A host that starts no interpreter, for tests of this machine's side."""

    def __init__(self, home):
        self.home, self.host = home, Host("far")
        self.write("profile", "printf 'Welcome'")
        self.write(".local/bin/rlaunch", RLAUNCH)
        self.answers(requests.Description("0", "", "python", "3", True))

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o700)
        return path

    def answers(self, value=None, **error):
        self.write("answer", requests.ANSWER_MARK + requests.encode(requests.Answer(value, **error)) + "\n")

    def got(self, name):
        return requests.decode((self.home / name).read_text(), dict)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The working folder of a test that calls rlaunch in its own process."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path / "home"))
    return folder


@pytest.fixture
def far(here, tmp_path, monkeypatch):
    if not shutil.which("rsync"):
        pytest.skip("needs rsync (.ci/run installs it)")
    machine = FarMachine(tmp_path / "far")
    ssh = machine.write("tools/ssh", SSH.format(home=machine.home))
    monkeypatch.setenv("PATH", f"{ssh.parent}:{os.environ['PATH']}")
    return machine


@pytest.fixture
def ended_run(here, tmp_path):
    """Makes a run's records, in a folder of the test's choice, without starting anything."""

    def make(path, started=1.0, state="finished"):
        path.mkdir(parents=True, exist_ok=True)
        launch = Launch(["rlaunch"], started, "far.example.org", str(path), "python", {}, None, Identity.own())
        (run := RunDir(path)).manifest_file.write(
            Manifest(
                id="1", name=path.name, profile="own", mode="nohup", cwd="/", seed=1, built_in=False, ports={},
                launches=[launch],
            )
        )  # fmt: skip
        run.end(state, "so it went")
        return run

    return make
