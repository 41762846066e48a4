"""The hook in users' interpreters: unseen by a script, and passed on to its children."""

import json
import os
import subprocess
import sys

import pytest
from in_process import new_run

from rlaunch.curves.claims import read_claims, with_hook
from rlaunch.launch.snapshot.frozen import frozen_environ
from rlaunch.launch.snapshot.record import take

CHILD = """
import builtins, json, os, sys, helper
open("events.out.tfevents." + sys.argv[1], "w").close()
ours = [folder for folder in sys.path if folder.endswith(("/hook", "/frozen"))]
facts = [os.environ.get("PYTHONPATH"), helper.VALUE, hasattr(builtins, "customised"), ours]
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
    os.system(" ".join(child("shell")))
    os.spawnve(os.P_WAIT, sys.executable, child("exec"), os.environ)
    process = multiprocessing.get_context("spawn").Process(target=here, args=["multiprocessing"])
    process.start()
    process.join()
    subprocess.run(child("clean"), env={})
    os.environ["PYTHONPATH"] = "/other"
    subprocess.run(child("replaced"))
"""


@pytest.mark.parametrize("has_own", [True, False])
def test_a_script_sees_its_users_pythonpath_and_its_children_get_the_hooks(tmp_path, has_own):
    run, work, site = new_run(tmp_path), tmp_path / "work", tmp_path / "site"
    files = {work / "parent.py": PARENT, work / "child.py": CHILD, work / "helper.py": "VALUE = 'old'"}
    for path, text in (files | {site / "sitecustomize.py": "import builtins; builtins.customised = 1"}).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    take(str(work), ["python", "parent.py"]).write(tmp_path / "code", whole=True)
    (work / "helper.py").write_text("VALUE = 'edited'")
    own = str(site) if has_own else None
    env = {"PATH": os.defpath} | ({"PYTHONPATH": own} if own else {})
    env = with_hook(env | frozen_environ(str(tmp_path / "code"), env), run)
    subprocess.run([sys.executable, "parent.py"], cwd=work, env=env, check=True)

    ways = ["parent", "inherited", "copied", "spawned", "shell", "exec", "multiprocessing"]
    expected = {key: [own, "old", has_own, []] for key in ways} | {"replaced": ["/other", "old", False, []]}
    seen = {path.stem: json.loads(path.read_text()) for path in work.glob("*.json")}
    assert seen == expected | {"clean": [None, "edited", False, []]}
    assert {path.suffix[1:] for path, _ in read_claims(run, set())} == set(expected)
