"""Real tools in runs that start after their project was edited."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import eventually

# The first run holds the others back until the test has made its edits.
GATE = """
import os, time
open("began", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def sweep_with_edits(cli, edits, *arguments):
    cli.run("sweep", "--name", "s", "--seeds", 2, "--parallel", 1, "--detach", *arguments)
    eventually((cli.folder / "began").exists)
    for name, text in edits.items():
        cli.write(name, text)
    cli.write("go", "")
    cli.run("wait", "s")
    assert cli.dir("s-1").manifest().code == cli.dir("s-2").manifest().code


def test_a_hydra_sweep_keeps_its_yaml_and_its_outputs_are_in_the_project(cli):
    main = "import hydra\n@hydra.main('conf', 'config', version_base=None)\ndef main(c):\n"
    cli.write("train.py", f"{GATE}{main}    print(c.agent.lr, file=open('rates', 'a'))\nmain()")
    cli.write("conf/config.yaml", "defaults: [agent: ppo, _self_]\nseed: 0\nhydra: {run: {dir: 'outputs/${seed}'}}")
    cli.write("conf/agent/ppo.yaml", "lr: 1")
    sweep_with_edits(cli, {"conf/agent/ppo.yaml": "lr: 2"}, "--", "python", "train.py", "seed={seed}")
    assert cli.read("rates") == "1\n1\n" and cli.read("conf/agent/ppo.yaml") == "lr: 2"
    kept = list(cli.folder.glob("outputs/*/.hydra/config.yaml"))
    assert len(kept) == 2 and all("lr: 1" in path.read_text() and not path.is_symlink() for path in kept)


def test_uv_run_gets_the_frozen_package_and_its_own_interpreter_is_recorded(cli, tmp_path):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv") or pytest.skip("needs uv")
    cli.env |= {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "cache"), "UV_PYTHON": sys.executable}
    subprocess.run(
        [uv, "init", "--lib", "--name", "mine", "--vcs", "none", "-q"], cwd=cli.folder, env=cli.env, check=True
    )
    cli.write("src/mine/__init__.py", "VALUE = 'old'")
    cli.write("train.py", f"import mine{GATE}print(mine.VALUE, file=open('seen', 'a'))")
    sweep_with_edits(cli, {"src/mine/__init__.py": "VALUE = 'edited'"}, "--", uv, "run", "train.py", "{seed}")
    assert cli.read("seen") == "old\nold\n"
    launch = cli.dir("s-2").manifest().launches[0]
    assert Path(launch.python).parent == cli.folder / ".venv/bin" and launch.packages.keys() == {"mine", "python"}
    installed = next(cli.folder.glob(".venv/lib/*/site-packages/mine-*/direct_url.json"))
    assert json.loads(installed.read_text())["url"] == cli.folder.as_uri()
