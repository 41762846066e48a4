"""The hook in users' interpreters: it reports the logs that a script and its children write."""

import json
import os
import subprocess
import sys

import pytest
from script_runs import ScriptRun

from rlaunch.curves.discovery import Logs, interpreters, with_hook, without_hook

CHILD = """
import builtins, json, os, signal, sys
open(sys.argv[1] + ".csv", "w").close()
open("input.csv").close()
ours = [folder for folder in sys.path if folder.endswith("/hook")]
facts = [hasattr(builtins, "customised"), ours, signal.getsignal(signal.SIGINT) is signal.default_int_handler]
json.dump(facts, open(sys.argv[1] + ".json", "w"))
"""
PARENT = """
import multiprocessing, os, runpy, subprocess, sys

def child(name):
    return [sys.executable, "child.py", name]

def here(name):
    sys.argv[1:] = [name]
    runpy.run_path("child.py")

if __name__ == "__main__":
    here("parent")
    subprocess.run(child("inherited"))
    subprocess.run(child("copied"), env=os.environ.copy())
    subprocess.run(child("spawned"), close_fds=False)
    os.system(" ".join([*child("background"), "& wait"]))
    os.spawnve(os.P_WAIT, sys.executable, child("exec"), os.environ)
    process = multiprocessing.get_context("spawn").Process(target=here, args=["multiprocessing"])
    process.start()
    process.join()
    subprocess.run(child("clean"), env={})
    open("draft", "w").close()
    os.replace("draft", "renamed.csv")
"""


@pytest.mark.parametrize("has_own", [True, False])
def test_a_script_and_its_children_report_their_logs_and_keep_their_own_sitecustomize(tmp_path, has_own):
    run, work, site = ScriptRun(tmp_path / "run").dir, tmp_path / "work", tmp_path / "site"
    files = {work / "parent.py": PARENT, work / "child.py": CHILD, work / "input.csv": ""}
    for path, text in (files | {site / "sitecustomize.py": "import builtins; builtins.customised = 1"}).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    env = {"PATH": os.defpath} | ({"PYTHONPATH": str(site)} if has_own else {})
    subprocess.run([sys.executable, "parent.py"], cwd=work, env=with_hook(env, run), check=True)

    ways = ["parent", "inherited", "copied", "spawned", "background", "exec", "multiprocessing"]
    seen = {path.stem: json.loads(path.read_text()) for path in work.glob("*.json")}
    assert seen == {way: [has_own, [], True] for way in ways} | {"clean": [False, [], True]}
    list((logs := Logs(run)).refresh([], thorough=True))
    assert {log.path.stem for log in logs.found.values()} == {*ways, "renamed"}
    assert [one["python"] for one in interpreters(run)] == [sys.executable]
    assert without_hook(with_hook(env, run)) == env


def test_two_runs_of_tensorboardx_that_start_in_one_second_get_a_file_each(tmp_path):
    (package := tmp_path / "tensorboardX").mkdir()
    (package / "__init__.py").write_text("from .event_file_writer import EventsWriter\nfrom .summary import *")
    (package / "summary.py").touch()
    writer = "class EventsWriter:\n def __init__(self, prefix, suffix=''): open(prefix + '.tfevents.1' + suffix, 'w')"
    (package / "event_file_writer.py").write_text(writer)
    for name in "ab":
        env = with_hook({}, ScriptRun(tmp_path / name).dir)
        command = [sys.executable, "-c", "import tensorboardX; tensorboardX.EventsWriter('events')"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert len(list(tmp_path.glob("events.tfevents.*"))) == 2
