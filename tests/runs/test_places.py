"""Runs that were copied, moved or renamed, that came from elsewhere, or that live on another machine."""

import errno
import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import SLEEP, TESTS, is_running
from msgspec.structs import replace

from rlaunch.runs.files import Record, try_lock
from rlaunch.runs.liveness import Identity
from rlaunch.runs.records import KeeperRecord
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.trust import is_trusted


def names(cli):
    return sorted(status["name"] for status in cli.json("status"))


def test_a_renamed_run_is_listed_resumed_and_stopped_under_its_new_name(cli):
    cli.up(cli.profile(job=SLEEP), name="a")
    cli.up(cli.profile(job=SLEEP), "--log-dir", "logs", name="linked")
    cli.run("down", "--all")
    cli.dir("a").path.rename(cli.dir("b").path)
    (cli.folder / "logs/linked").rename(cli.folder / "logs/other")
    assert names(cli) == ["b", "linked"]
    for name in ("b", "linked"):
        assert f"rlaunch down {name}" in cli.run("resume", name).stdout
        assert cli.run("down", name).stdout.startswith(f"{name} stopped")
    assert cli.leftovers() == []


def test_a_live_run_goes_on_when_it_is_renamed(cli):
    pid = cli.up(cli.profile(job=SLEEP), name="a")["processes"][0]["pid"]
    cli.dir("a").path.rename(cli.dir("b").path)
    time.sleep(2)  # long enough for its supervisor to have missed its folder
    assert names(cli) == ["b"] and cli.status("b")["state"] == "running" and is_running(pid)
    cli.run("down", "b")
    assert cli.leftovers() == [] and os.listdir(cli.home / "runs") == ["b"]


def test_a_resumed_copy_gets_a_name_of_its_own_and_down_all_stops_it(cli):
    cli.up(cli.profile(job=SLEEP))
    cli.run("down")
    shutil.copytree(cli.dir().path, cli.folder / "backup/run")
    assert cli.json("status", "backup/run")["name"] == "./backup/run"
    resumed = cli.run("resume", "backup/run")
    assert "job: sleep 600" in resumed.stderr and "rlaunch down run-2" in resumed.stdout
    assert names(cli) == ["run", "run-2"]
    cli.run("down", "--all")
    assert cli.leftovers() == []


def test_a_run_from_elsewhere_starts_and_deletes_nothing_that_it_names(cli, tmp_path):
    theirs = {"RLAUNCH_HOME": str(tmp_path / "theirs")}
    cli.run("up", cli.profile(job="sh -c 'touch ran; false'"), "-m", "child", "--name", "run", env=theirs, code=1)
    (cli.folder / "ran").unlink()
    (cli.home / "runs").mkdir(parents=True)
    (tmp_path / "theirs/runs/run").rename(cli.dir().path)
    interpreter, precious = cli.write("python", "#!/bin/sh\ntouch ran\n"), cli.write("precious", "mine")
    interpreter.chmod(0o755)
    cli.dir().profile.write(cli.dir().profile.read() | {"python": str(interpreter)})
    cli.dir().tmux.path.write_text(json.dumps({"socket": str(precious), "server": {"pid": 1, "birth": "x"}}))

    assert "--trust" in cli.run("doctor", "run", code=1).stdout
    refusal = cli.refused("resume", "run")
    assert "touch ran; false" in refusal and "--trust" in refusal
    cli.run("down", "run")
    assert not (cli.folder / "ran").exists()
    cli.run("resume", "run", "--trust", "--python", sys.executable, code=1)
    assert (cli.folder / "ran").exists()
    cli.dir().tmux.path.write_text(json.dumps({"socket": str(precious), "server": {"pid": 1, "birth": "x"}}))
    cli.run("clean", "run", "--yes")
    assert precious.read_text() == "mine" and not cli.dir().path.exists()


@pytest.mark.parametrize(
    ("section", "key", "value"), [("env", "id", "os:mkdir"), ("agent", "name", "old.payload:Agent")]
)
def test_a_built_in_run_from_elsewhere_imports_no_module_on_resume(cli, section, key, value):
    run = shutil.copytree(TESTS / "stored/format-1", cli.folder / "old")
    (run / "payload.py").write_text("open('ran', 'w')")
    settings = json.loads((run / "profile.json").read_text())
    settings[section][key] = value
    (run / "profile.json").write_text(json.dumps(settings))
    assert f"would import {value.partition(':')[0]}" in cli.refused("resume", run, "--steps", 3000)


def as_if_on(run, host):
    manifest = run.manifest()
    launch = replace(manifest.launches[-1], host=host, launcher=Identity(1, "other-boot:1"))
    run.manifest_file.write(replace(manifest, launches=[launch]))
    run.keeper.write(KeeperRecord(Identity(1, "other-boot:1"), working=True))
    run.outcome.remove()


def test_a_run_on_another_machine_shows_as_that_until_it_has_long_been_silent(cli):
    cli.run("up", cli.profile(job="true"), "-m", "child", "--name", "run")
    as_if_on(cli.dir(), "lab2")
    status = cli.json("status", "run")
    assert (status["state"], status["host"]) == ("elsewhere", "lab2")
    assert "live on lab2" in cli.refused("resume", "run")
    assert "live on lab2" in cli.refused("clean", "run", "--yes", code=1)
    cli.run("clean", "--yes")
    cli.run("down", "--all")
    assert cli.status()["state"] == "elsewhere"
    for path in (cli.dir().keeper.path, cli.dir().manifest_file.path):
        os.utime(path, (time.time() - 3600,) * 2)
    assert cli.status()["state"] == "failed"


def test_another_machine_of_the_same_name_is_told_from_a_reboot_by_its_pulse(cli):
    cli.run("up", cli.profile(job="true"), "-m", "child", "--name", "run")
    as_if_on(cli.dir(), socket.gethostname())
    with subprocess.Popen(["sh", "-c", 'while sleep 0.2; do touch "$0"; done', cli.dir().keeper.path]) as keeper:
        state = cli.status()["state"]
        keeper.terminate()
    assert state == "elsewhere"


def test_a_lock_is_exclusive_on_a_file_system_without_flock(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with try_lock(tmp_path / "a"), try_lock(tmp_path / "b"):
        assert try_lock(tmp_path / "a") is None
    with try_lock(tmp_path / "a") as again:
        assert again.fileno() > 2


@pytest.mark.parametrize(("method", "ask"), [("read_bytes", Record.read), ("stat", Record.exists)])
def test_a_stale_nfs_handle_is_tried_again(tmp_path, monkeypatch, method, ask):
    record, real, failures = Record(tmp_path / "x.json", bool), getattr(Path, method), [errno.ESTALE] * 3
    record.write(True)

    def flaky(path, **options):
        if failures:
            raise OSError(failures.pop(), "Stale file handle")
        return real(path, **options)

    monkeypatch.setattr(Path, method, flaky)
    assert ask(record) is True and not failures


def test_a_runs_folder_never_holds_a_secret_and_its_secrets_go_with_it(cli):
    def holders(folder):
        return [path.name for path in folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    profile = cli.profile(settings={"environ": {"KEY": "s3cret-1"}}, job=SLEEP)
    cli.up(profile, "--on-end", "true s3cret-2", env={"WANDB_API_KEY": "s3cret-3"})
    assert holders(cli.dir().path) == [] and "caller.json" in holders(cli.home / "private")
    assert not (cli.home / "private").stat().st_mode & 0o077
    cli.run("down")
    assert holders(cli.dir().path) == [] and sorted(holders(cli.home / "private")) == ["environ.json", "notify.json"]
    cli.run("clean", "run", "--yes")
    assert holders(cli.home / "private") == []


def test_a_run_is_trusted_for_being_the_same_folder_and_not_for_its_path(cli, tmp_path, monkeypatch):
    cli.run("run", "--name", "run", "--mode", "child", "--", "true")

    def trusted(home):
        monkeypatch.setenv("RLAUNCH_HOME", str(home))
        return is_trusted(RunDir(home / "runs/run"))

    assert trusted(cli.home)
    assert trusted(shutil.copytree(cli.home, tmp_path / "on-a-larger-disk"))
    archive = shutil.make_archive(tmp_path / "shared", "zip", cli.dir().path)
    shutil.rmtree(cli.dir().path)
    shutil.unpack_archive(archive, cli.dir().path)
    assert not trusted(cli.home)
    cli.home.rename(tmp_path / "theirs")
    shutil.unpack_archive(archive, cli.dir().path)
    assert not trusted(cli.home)
