"""`--on-end` and `notify.on_stall`, on real runs."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest
from harness import SLEEP, TESTS, eventually, is_running, python
from in_process import profile_with

from rlaunch.config.load import parse_assignment
from rlaunch.config.notify import NotifySettings, hide_hooks
from rlaunch.launch import notifier, resuming, start
from rlaunch.launch.hook import start_hook
from rlaunch.launch.notifier import notify_log
from rlaunch.runs.rundir import RunDir

RECORD = 'cat > status.json; echo "$RLAUNCH_SUMMARY" >> told'


def told(cli):
    """Each call of the hook, once no more is owed."""
    eventually(lambda: not os.listdir(cli.home / "notify"))
    return (cli.folder / "told").read_text().splitlines()


def watcher_of(cli):
    def is_watcher(process):
        is_ours = (process.info["environ"] or {}).get("RLAUNCH_HOME") == str(cli.home)
        words = process.info["cmdline"] or [""]
        return is_ours and words[0] != "/bin/sh" and "rlaunch.queue.runner" in " ".join(words)

    return next((process for process in psutil.process_iter(["cmdline", "environ"]) if is_watcher(process)), None)


def kill_all(cli, *others):
    """Frozen first, so that none replaces another."""
    records = cli.dir().records().values()
    pids = [cli.dir().keeper.require().identity.pid, *others]
    pids += [identity.pid for record in records for identity in (record.supervisor, record.program)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    eventually(lambda: not any(map(is_running, pids)))


def test_nothing_stays_behind_when_the_watcher_finishes_while_the_end_is_noted(cli, monkeypatch):
    cli.run("run", "--name", "run", "--mode", "child", "--", "true")
    monkeypatch.setenv("RLAUNCH_HOME", str(cli.home))
    run, as_json = cli.dir(), notifier.as_json
    notifier.subscribe(run, run.manifest(), NotifySettings(on_end="true"), {})
    (folder,) = map(notifier.WatchDir, (cli.home / "notify").iterdir())
    monkeypatch.setattr(notifier, "as_json", lambda status: folder.subscription.remove() or as_json(status))
    notifier.note_end(run)
    assert not folder.path.exists()


def test_each_launch_is_told_of_once_with_its_status(cli):
    hook = f"{RECORD} # https://chat.invalid/s3cret"
    cli.up(cli.profile(job=["sh", "-c", "test -e go || sleep 600"]), "--on-end", hook)
    cli.run("down")
    cli.write("go", "")
    cli.run("resume", "--mode", "child")
    stopped, finished = told(cli)
    assert stopped.startswith("run stopped: ") and finished == "run finished: job finished"
    assert json.loads(cli.read("status.json")) == cli.json("status", "run")
    assert notify_log(cli.dir()).read_text().count("on_end succeeded") == 2
    public = [path for path in cli.home.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    assert public and not any(b"s3cret" in path.read_bytes() for path in public)


def test_a_run_that_dies_with_its_keeper_is_told_of_by_a_watcher_that_was_replaced(cli):
    cli.up(cli.profile(job=SLEEP), "--on-end", RECORD)
    first = eventually(lambda: watcher_of(cli))
    first.kill()
    eventually(lambda: (second := watcher_of(cli)) and second != first)
    kill_all(cli)
    (line,) = told(cli)
    assert line.startswith("run failed: its supervisors vanished")


def test_after_a_power_cut_the_next_command_tells(cli):
    cli.up(cli.profile(job=SLEEP), "--on-end", RECORD)
    runner = eventually(lambda: watcher_of(cli))
    kill_all(cli, runner.ppid(), runner.pid)
    cli.run("status")
    assert len(told(cli)) == 1 and json.loads(cli.read("status.json"))["state"] == "failed"


def test_a_queued_run_that_is_cancelled_is_told_of(cli, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(cli.home))
    profile = profile_with(cli.profile(job=SLEEP), f"notify.on_end={RECORD}")
    start.up(start.Request(profile, "run", mode="nohup", environ=cli.env, cwd=str(cli.folder)), hold=True)
    assert watcher_of(cli) is None
    cli.run("down", "run")
    assert [line.partition(":")[0] for line in told(cli)] == ["run stopped"]


def test_a_stall_is_told_of_once_for_each_step(cli):
    script = "import os, time\nfor n in (1, 2):\n print('step', n, 'return 7')\n while not os.path.exists(str(n)): time.sleep(0.1)"  # noqa: E501
    metrics = {"pattern": r"step (?P<step>\d+) return (?P<value>\d+)", "stall_timeout": 1}
    cli.up(
        cli.profile(
            settings={"metrics": metrics, "tensorboard": False, "notify": {"on_stall": RECORD}}, job=python(script)
        )
    )
    for step in (1, 2):
        eventually(lambda step=step: f"run stalled (step {step}, mean return 7)" in cli.read("told"))
        cli.write(str(step), "")
    lines = told(cli)
    assert len(lines) == len(set(lines))


@pytest.mark.parametrize("trust", [False, True])
def test_the_hooks_of_a_run_from_elsewhere_need_trust(cli, monkeypatch, trust):
    monkeypatch.setenv("RLAUNCH_HOME", str(cli.home))
    monkeypatch.chdir(cli.folder)
    run = RunDir(shutil.copytree(TESTS / "stored/format-1", cli.folder / "theirs"))
    run.notify_settings.path.parent.mkdir()
    run.notify_settings.write({"on_end": "echo theirs >> told"})
    changes = [parse_assignment("steps=1M"), parse_assignment(f"python={sys.executable}")]
    planned = resuming.resume(run, changes, "nohup", hold=True, environ=cli.env, trust=trust)
    cli.run("down", "--all")
    if trust:
        assert "It brings a hook, on_end: echo theirs >> told" in planned.notices and told(cli) == ["theirs"]
    else:
        assert "hooks and tracker are left out" in planned.notices[0] and not (cli.home / "notify").exists()


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("echo no route >&2; exit 3", "no route\n"),
        ("no-such-mailer", "on_end failed with exit status 127."),
        ("trap '' TERM; setsid sleep 600 & echo $! > pid; wait", "on_end was killed after 1 s"),
    ],
)
def test_a_hook_that_fails_or_hangs_is_logged_and_leaves_nothing(tmp_path, command, verdict):
    status, timeout = {"name": "a", "padding": "x" * 200_000}, 1 if "sleep" in command else 60
    place = {"environ": os.environ, "cwd": str(tmp_path), "log": tmp_path / "log"}
    assert start_hook("on_end", command, status, "", timeout=timeout, **place).wait() == 0
    assert verdict in (tmp_path / "log").read_text()
    assert not any(is_running(int(path.read_text())) for path in tmp_path.glob("pid"))


def test_a_recorded_command_line_shows_no_hook():
    words = ["up", "--on-end", "a", "--on-end=b", "--set", "notify.on_stall=c", "--set=Notify={on_end: d}", "x=1"]
    hidden = ["up", "--on-end", "?", "--on-end=?", "--set", "notify.on_stall=?", "--set=Notify=?", "x=1"]
    assert hide_hooks(words, "?") == hidden
