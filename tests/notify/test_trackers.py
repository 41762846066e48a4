"""Mirroring, with the real clients: Weights & Biases offline, and MLflow on a local store."""

import http.server
import json
import math
import os
import shutil
import sqlite3
import struct
import threading
from contextlib import closing

import pytest
from harness import TESTS, eventually, python
from msgspec import to_builtins

from rlaunch.common.errors import UserError
from rlaunch.config.notify import NotifySettings, check_tracker
from rlaunch.config.schema import ProcessSettings, Profile
from rlaunch.curves.store import CurveWriter
from rlaunch.launch.notifier import WatchDir, notify_log, subscribe
from rlaunch.notify.mirror import Mirror
from rlaunch.notify.redaction import shareable_settings
from rlaunch.notify.trackers import TRACKERS
from rlaunch.runs import metrics
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

NO_NETWORK = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
# It prints what the file `todo` asks for, as the file grows, until it finds the word "end".
SCRIPT = """
import time
done = 0
while True:
    for word in open('todo').read().split()[done:]:
        if word == 'end':
            raise SystemExit
        done += 1
        print('step', 10 * done, 'return', word)
    time.sleep(0.1)
"""


def start(cli, tracker, todo, timeout=200, **environ):
    cli.env |= NO_NETWORK | {"WANDB_CACHE_DIR": str(cli.folder), "WANDB_CONFIG_DIR": str(cli.folder)} | environ
    cli.write("todo", todo)
    settings = {
        "metrics": {"pattern": r"step (?P<step>\d+) return (?P<value>\S+)", "window": 1},
        "tensorboard": False,
        "vars": {"lr": "0.1", "api_key": "s3cret-1"},
        "environ": {"DATA": "s3cret-2"},
        "notify": {"tracker": tracker, "project": "lab/a", "timeout": timeout},
    }
    cli.up(cli.profile(settings=settings, job=python(SCRIPT, "--token", "s3cret-3")), "--label", "night")


def until_sent(cli):
    eventually(lambda: not os.listdir(cli.home / "notify"), 200)
    return notify_log(cli.dir()).read_text()


def test_mlflow_follows_a_live_run_and_its_resume(cli):
    store = cli.folder / "mlflow.db"

    def query(statement):
        with closing(sqlite3.connect(store, timeout=60)) as database:
            return database.execute(statement).fetchall()

    def curve():
        return query("select distinct step, iif(is_nan, 'nan', value) from metrics where key='return' order by step")

    start(cli, "mlflow", "1 2", MLFLOW_TRACKING_URI=f"sqlite:///{store}")
    eventually(lambda: "Mirroring" in notify_log(cli.dir()).read_text() and curve() == [(10, 1), (20, 2)], 200)
    assert cli.status()["state"] == "running"
    cli.run("down")
    assert "The mirror is complete" in until_sent(cli) and query("select status from runs") == [("KILLED",)]
    cli.write("todo", "1 2 nan 4 end")
    cli.run("resume", "--mode", "child", "--set", "vars.lr=0.2")
    until_sent(cli)
    assert curve() == [(10, 1), (20, 2), (30, "nan"), (40, 4)]
    assert query("select name, status from runs") == [("run", "FINISHED")]
    assert query("select value from params where key='vars.lr'") == [("0.1",)]
    assert {("now.vars.lr", "0.2"), ("labels", "night")} <= set(query("select key, value from tags"))
    assert b"s3cret" not in store.read_bytes()


def wandb_records(path):
    """The file is a LevelDB log after a 7-byte header. A small one holds each record whole."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    while at < len(content):
        _, length, _ = struct.unpack_from("<IHB", content, at)
        yield Record.FromString(content[at + 7 : (at := at + 7 + length)])


def test_wandb_gets_the_curve_and_the_settings(cli):
    start(cli, "wandb", "1 nan 3 end")
    assert "The mirror is complete" in until_sent(cli)
    (path,) = cli.folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    run = next(record.run for record in records if record.HasField("run"))
    rows = [values(record.history.item) for record in records if record.HasField("history")]
    assert (run.project, run.display_name, list(run.tags)) == ("lab-a", "run", ["night"])
    assert values(run.config.update)["vars.lr"] == "0.1" and b"s3cret" not in path.read_bytes()
    assert [row["step"] for row in rows] == [10, 20, 30] and rows[2]["return"] == 3 and math.isnan(rows[1]["return"])


def test_a_tracker_that_fails_and_then_hangs_never_touches_the_run(cli):
    asked, over = [], threading.Event()

    class Outage(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(403) if len(asked) == 1 else over.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Outage) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            start(cli, "mlflow", "1", 1, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{server.server_port}", no_proxy="*")
            eventually(lambda: len(asked) > 1, 200)
            cli.write("todo", "1 2 end")
            assert cli.until(lambda status: status["state"] == "finished")["step"] == 20
            assert "The tracker failed, and is tried again" in notify_log(cli.dir()).read_text()
            assert "did not take the last values" in until_sent(cli)
        finally:
            over.set()
            server.shutdown()


def test_after_an_outage_each_point_of_an_agents_curves_is_sent_once(tmp_path, monkeypatch):
    taken, failures = [], [ConnectionError()]

    class Flaky:
        id = address = "one"

        def __init__(self, description, earlier_id):
            assert description.settings["agent.name"] == "a3c"

        def log(self, rows):
            if failures:
                raise failures.pop()
            taken.extend((step, row["return"]) for step, row in rows.items() if "return" in row)

    monkeypatch.setitem(TRACKERS, "mlflow", Flaky)
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path))
    run, settings = (
        RunDir(shutil.copytree(TESTS / "stored/format-1", tmp_path / "run")),
        NotifySettings(tracker="mlflow"),
    )
    run.notify_settings.path.parent.mkdir()
    run.notify_settings.write(to_builtins(settings))
    subscribe(run, run.manifest(), settings, {})
    mirror, stored = Mirror(run, WatchDir(tmp_path / "notify" / run.manifest().id)), metrics.read_all(run)
    with pytest.raises(ConnectionError):
        mirror.send()
    mirror.send()
    CurveWriter(run, 9000).add(Progress(step=9000, mean_return=7))
    mirror.send()
    assert stored and taken == [*((row.step, row.mean_return) for row in stored), (9000, 7)]


def test_mlflow_keeps_apart_the_names_that_it_cannot_spell():
    keys = [TRACKERS["mlflow"]._key(name) for name in ("acc@1", "acc%1", "acc_1", "charts/return")]
    assert len(set(keys)) == 4 and keys[2:] == ["acc_1", "charts/return"]


def test_what_is_named_like_a_secret_is_hidden_wherever_it_recurs():
    shell = "API_KEY=aaa train --password bbb --db pg://me:ccc@db -H 'Authorization: Bearer ddd' --max-tokens 5"
    processes = {
        "a": ProcessSettings(("sh", "-c", shell), environ={"HF_TOKEN": "eeeeee"}),
        "b": ProcessSettings("train --wandb-key 'f f f' --secret=ggg eeeeee hhhhhh --key-size 8"),
    }
    profile = Profile(processes=processes, vars={"token": "iii", "lr": "0.1"}, notify=NotifySettings(on_end="jjj"))
    shared = shareable_settings(profile, {"WANDB_API_KEY": "hhhhhh"})
    assert not any(secret in str(shared) for secret in [*(letter * 3 for letter in "abcdeghij"), "f f"])
    assert "--max-tokens 5" in shared["processes.a.command"] and "--key-size 8" in shared["processes.b.command"]
    assert shared["vars.lr"] == "0.1"


def test_a_missing_client_is_refused_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install wandb"):
        check_tracker(NotifySettings(tracker="wandb"))
