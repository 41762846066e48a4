"""Real runs find their own event files, wherever they are, and never a neighbour's."""

import json
import subprocess
import sys

from rlaunch.results.reading import Run

# Both runs write to one folder, while the other one does. With -I, Python leaves rlaunch's hook out.
NEIGHBOUR = """
import os, shutil, subprocess, sys, time
from tensorboard.summary import Writer

def log(folder, tag):
    writer = Writer(folder)
    for step in (1, 2, 3):
        writer.add_scalar(tag, int(sys.argv[1]) * step, step)
    writer.flush()

if sys.argv[2:]:
    log("runs/shared", "unhooked")
    open("began" + sys.argv[1], "w").close()
    while not os.path.exists("go"):
        time.sleep(0.1)
else:
    log("runs/shared", "charts/episodic_return")
    log("brief" + sys.argv[1], "deleted")
    shutil.rmtree("brief" + sys.argv[1])
    subprocess.run([sys.executable, "-I", *sys.argv, "child"], check=True)
"""
READER = """
import json, sys
sys.modules.update(torch=None, gymnasium=None, tensorboard=None, matplotlib=None)
from rlaunch.api import open_run
from rlaunch.runs.rundir import RunDir
from rlaunch.curves.follower import ScriptFollower
run = open_run("r1")
(run.path / "scalars" / "index.json").unlink()
ScriptFollower(RunDir(run.path)).finish()
print(json.dumps([run.status["state"], run.settings["processes"]["main"]["command"], run.curve("return")]))
"""


def test_two_runs_in_one_folder_each_get_their_own_events_and_read_with_no_torch(cli):
    cli.write("t.py", NEIGHBOUR)
    for gain in (1, 10):
        cli.run("run", "-m", "nohup", "--name", f"r{gain}", "--", "python", "t.py", gain)
    for gain in (1, 10):
        cli.until(lambda status: "unhooked" in Run(cli.dir(status["name"])).metrics, f"r{gain}", seconds=120)
    cli.write("go", "")
    for gain in (1, 10):
        assert cli.until(lambda status: status["state"] == "finished", f"r{gain}")["mean_return"] == 2 * gain
        for tag in ("charts/episodic_return", "deleted", "unhooked"):
            assert Run(cli.dir(f"r{gain}")).curve(tag) == [(1, gain), (2, 2 * gain), (3, 3 * gain)]
    read = subprocess.check_output([sys.executable, "-c", READER], env=cli.env)
    assert json.loads(read) == ["finished", ["python", "t.py", "1"], [[1, 1], [2, 1.5], [3, 2]]]
