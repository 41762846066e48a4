"""The tutorial's commands, run as a reader would type them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from harness import REPOSITORY


def session():
    """Each command after the install, with the output that the page shows for it."""
    text = (REPOSITORY / "docs/tutorial.md").read_text().partition("## Launch one run")[2]
    for block in re.findall(r"(?s)```console\n(.*?)```", text.replace("\\\n", "")):
        for step in re.split(r"(?m)^\$ ", block)[1:]:
            command, _, shown = step.partition("\n")
            yield command, shown


def words(text):
    """Without what changes from one night to the next: times, sizes, digests and paths."""
    return set(re.findall(r"(?<![\w/])[a-z][a-z_=-]{3,}(?![\w/])", text))


def test_the_night_and_the_morning_go_as_the_tutorial_says(cli):
    shutil.copytree(REPOSITORY / "examples/tutorial", cli.folder, dirs_exist_ok=True)
    environ = cli.env | {"PATH": f"{Path(sys.executable).parent}:{cli.env['PATH']}", "COLUMNS": "120"}
    steps = list(session())
    assert len(steps) > 10
    for command, shown in steps:
        done = subprocess.run(
            command,
            shell=True,
            env=environ,
            cwd=cli.folder,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == int(command.startswith("rlaunch wait") and " failed" in shown), done.stdout
        assert words(shown) <= words(done.stdout), f"{command}\n{done.stdout}"
    assert {run["state"] for run in cli.json("status")} == {"finished"}
    assert len(re.findall(r"scores \d+", cli.run("logs", "scores").stdout)) == 6
    assert (cli.folder / "night.pdf").exists()
