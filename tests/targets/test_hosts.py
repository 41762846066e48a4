"""The way to a host, and what is remembered of it."""

import json
import os
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rlaunch.common.errors import RunError, TryLater, UserError
from rlaunch.runs.status import read_status
from rlaunch.targets import hosts, requests, ssh
from rlaunch.targets.hosts import Host
from rlaunch.targets.ssh import Connection, UnreachableError

LOGIN_SHELLS = [shell for shell in ("sh", "bash", "zsh", "tcsh", "fish") if shutil.which(shell)]


@given(
    st.binary(max_size=30).map(lambda raw: raw.replace(b"\0", b"").replace(b"'", b"")), st.sampled_from(LOGIN_SHELLS)
)
def test_any_script_passes_a_login_shell_unchanged(text, shell):
    line = ssh.through_login_shell(f"printf %s '{os.fsdecode(text)}'")
    assert subprocess.run([shell, "-c", line], capture_output=True).stdout == text


@pytest.mark.parametrize("name", ["-oProxyCommand=true", "", "a b", "../up", "lab:22", "lab;ls", "x" * 201, "ü"])
def test_a_name_that_is_no_hosts_is_refused(name):
    with pytest.raises(UserError, match="cannot name a host"):
        Host(name)


def test_a_slow_shell_is_waited_for_and_a_silent_one_is_not(far, monkeypatch):
    monkeypatch.setattr(ssh, "CONNECT_SECONDS", 0)
    far.write("profile", "printf 'Loading conda'; sleep 1.2")
    assert far.host.connection.run("cat; echo bad >&2; exit 3", b"given").stdout == b"given"
    far.write("profile", "exec sleep 60")
    with pytest.raises(UnreachableError, match="does not answer"):
        far.host.connection.run("true", shell_seconds=0.2)
    far.write("profile", "")
    with pytest.raises(UnreachableError, match="does not answer"):
        far.host.connection.run("exec sleep 60", seconds=0.5)


def test_ssh_is_that_of_the_shell_that_asked(far):
    with pytest.raises(RunError, match="ssh is not installed"):
        Connection("far", {"PATH": str(far.home)}).run("true")
    agent = Connection("far", {**os.environ, "SSH_AUTH_SOCK": "theirs"}).run('echo "$SSH_AUTH_SOCK"')
    assert agent.stdout == b"theirs\n"


def test_each_kind_of_failure_is_told_apart(far):
    def failure():
        with pytest.raises(UserError) as caught:
            far.host.ask(requests.Describe(), requests.Description)
        return isinstance(caught.value, TryLater), caught.value.exit_status, str(caught.value)

    far.answers(error="No such run.", exit_status=2)
    assert failure() == (False, 2, "On far: No such run.")
    far.answers(error="The disk is full.", exit_status=1, may_pass=True)
    assert failure() == (True, 1, "On far: The disk is full.")
    far.answers(["something else"])
    assert "makes no sense" in failure()[2]
    far.write(".local/bin/rlaunch", "#!/bin/sh\necho MemoryError >&2; exit 1")
    assert failure() == (False, 1, "rlaunch failed on far: MemoryError.")
    far.write(".local/bin/rlaunch", "#!/bin/sh\necho No such command >&2; exit 2")
    assert "rlaunch doctor --host far" in failure()[2]
    far.write("profile", "echo 'Permission denied (publickey).' >&2; exit 255")
    assert failure()[:2] == (True, 255) and "Permission denied (publickey)" in failure()[2]


def test_an_interpreter_is_remembered_only_once_it_has_worked(far):
    with pytest.raises(hosts.NotInstalledError):
        Host("far", "~/missing").ask(requests.Describe(), requests.Description)
    assert far.host.python is None
    far.write("my env/bin/python", "#!/bin/sh\ncat answer")
    Host("far", "~/my env").ask(requests.Describe(), requests.Description)
    assert far.host.python == "~/my env"
    Host("far", "").ask(requests.Describe(), requests.Description)
    assert far.host.python is None


def test_a_silent_host_fails_no_run_and_hides_no_other(far, ended_run):
    done = read_status(ended_run(far.home / "done"))
    far.answers(requests.Listed([done, replace(done, name="going", state="running", steps_per_second=5)], ["grid"]))
    far.host.expect_runs([])
    assert [status.state for _, status in hosts.all_statuses(print)] == ["finished", "running"]

    far.write("profile", "echo 'No route to host' >&2; exit 255")
    said = []
    ended, going = (status for _, status in hosts.all_statuses(said.append))
    assert (ended.state, going.state, going.steps_per_second, going.host) == ("finished", "unreachable", 0, "far")
    assert "No route to host" in going.reason and "last seen running" in going.reason and len(said) == 1
    assert str(hosts.find("grid", print)) == "far:grid" and hosts.find("other", print) is None

    Host("near").remember([done])
    assert far.host.seen_from_here(done).name == "far:done"
    with pytest.raises(UserError, match="far:done, near:done"):
        hosts.find("done", print)


def test_a_damaged_record_loses_no_run_and_a_newer_one_is_left_alone(far, here):
    far.host.expect_runs(["KEY"])
    record = here.parent / "home/hosts/far/host.json"
    record.write_text("{")
    assert [host.name for host in hosts.hosts_with_runs(print)] == ["far"]
    record.write_text(newer := json.dumps({"format": 99}))
    said = []
    assert hosts.hosts_with_runs(said.append) == [] and "Upgrade rlaunch" in said[0] and hosts.hosts_by_name() == {}
    with pytest.raises(RunError):
        far.host.expect_runs([])
    assert record.read_text() == newer
