"""`rerun` and `diff`."""

import subprocess
import sys

from rlaunch.launch.snapshot import tracking
from rlaunch.runs.records import Process

TRAIN = """
import os, random, sys, model
random.seed(int(sys.argv[1]))
scale = float(open("conf.yaml").read().split()[1]) * float(os.environ["LR"]) * float(os.environ["FROM_SHELL"])
print(scale, file=open("model.pt", "w")), print(scale, file=open("scales.txt", "a"))
for step in range(1, 6):
    print(f"step={step} return={model.BIAS + scale * random.random() + float(os.getenv('EXTRA', 0))}")
"""
PATTERN = r"metrics.pattern=step=(?P<step>\d+) return=(?P<value>\S+)"


def commit(cli):
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*git, *arguments], cwd=cli.folder, check=True)


def printed(cli, name):
    return [line for line in cli.dir(name).log("main").read_text().splitlines() if "return=" in line]


def test_a_rerun_gives_the_same_curve_whatever_was_edited_since_and_diff_shows_what_was(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (package := next(tmp_path.glob("venv/lib/*/site-packages")) / "gym-1.0.dist-info").mkdir()
    files = {
        "train.py": TRAIN,
        "model.py": "BIAS = 1",
        "conf.yaml": "scale: 2",
        "go.sh": "FROM_SHELL=3 python train.py $1",
    }
    for name, text in files.items():
        cli.write(name, text)
    commit(cli)
    flags = ("-m", "child", "--name", "a", "--python", "../venv", "--set", PATTERN, "--set", "tensorboard=false")
    first = cli.json(
        "run", *flags, "--label", "x", "--", "sh", "go.sh", "{seed}", env={"LR": "5", "MY_TOKEN": "s3cret"}
    )
    edits = {"model.py": "BIAS = 7", "conf.yaml": "scale: 8", "go.sh": files["go.sh"].replace("3", "9")}
    for name, text in edits.items():
        cli.write(name, text)
    commit(cli)
    package.rename(package.with_name("gym-1.1.dist-info"))

    said = cli.run("rerun", "a", env={"LR": "6", "EXTRA": "1"}, cwd=tmp_path).stderr
    again = cli.status("a-rerun")
    assert printed(cli, "a-rerun") == printed(cli, "a") and len(printed(cli, "a")) == 5
    assert [again[key] for key in ("mean_return", "seed", "labels")] == [first["mean_return"], first["seed"], ["x"]]
    assert "gym 1.0 -> 1.1" in said and "EXTRA, LR" in said
    same = cli.json("diff", "a", "a-rerun")
    assert {key for key, value in same.items() if value} == {"runs", "packages"}

    said = cli.run("rerun", "a", "--latest-code", "--name", "b", "--set", "environ.LR=100", "--seed", 1).stderr
    assert "The code has changed" in said and printed(cli, "b") != printed(cli, "a")
    assert {path.name: path.read_text() for path in cli.dir("a").path.glob("replaced/*")} == {"model.pt": "30.0\n"}
    assert (cli.read("model.pt"), cli.read("scales.txt")) == ("7200.0\n", "30.0\n30.0\n7200.0\n")
    shown = cli.run("diff", "a", "b").stdout
    assert all(text in shown for text in ("-BIAS = 1\n+BIAS = 7", "+scale: 8", "b/go.sh", "seed", "1.1"))
    assert ["LR", "5", "100"] in [line.split() for line in shown.splitlines()]
    assert "--state failed" in cli.refused("rerun")

    # One process that starts again with edited code makes its run unlike any other.
    run, before = cli.dir("b"), cli.dir("b").manifest().code
    process = Process("main", ["sh", "go.sh"], {}, str(cli.folder))
    assert tracking.note_restart(run, process, latest=False) == process and run.manifest().restarts == []
    cli.write("model.py", "BIAS = 0")
    tracking.note_restart(run, process, latest=True)
    assert run.manifest().code not in (before, run.manifest().restarts[0].digest)
    assert (tracking.versions(run)[1] / "files/model.py").read_text() == "BIAS = 0"


def test_a_nights_failures_run_again_with_the_fix_in_their_sweep_and_their_chain_and_only_once(cli):
    gate = "import os, sys, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
    cli.write("t.py", gate + "assert sys.argv[1] == '1'")
    cli.run("sweep", "--name", "s", "--detach", "--grid", "vars.x=1,2", "--", "python", "t.py", "{vars.x}")
    cli.run("run", "--name", "a", "--after", "s", "--", "touch", "{run_dir}/made")
    cli.run("run", "--name", "b", "--after", "a", "--", "cat", "{after.run_dir}/made")
    cli.write("go", "")
    cli.run("wait", "b", code=1)
    cli.write("t.py", "pass")
    started = cli.json("rerun", "--state", "failed", "--latest-code")
    assert [run["name"] for run in started] == ["s-2-rerun", "a-rerun", "b-rerun"]
    cli.run("wait", "b-rerun")
    old, new = cli.dir("s-1").manifest(), cli.dir("s-2-rerun").manifest()
    assert (new.sweep, new.rerun_of, new.seed) == ("s", "s-2", cli.status("s-2")["seed"]) and new.code != old.code
    assert cli.json("rerun", "--state", "failed") == [] and cli.status("s-2")["state"] == "failed"
