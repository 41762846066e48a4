"""`rlaunch run`: one command, with no profile."""

import json

import pytest
from harness import SLEEP, python

REPORT = "import json, os, sys; json.dump([sys.argv[1:], os.environ['TOKEN']], open('seen', 'w'))"


def test_the_command_gets_its_words_placeholders_and_variables(cli):
    words = ["--seed", "{seed}", "--json", "{vars.lr}", "$HOME; x", "--", ""]
    cli.run("run", "-m", "child", "--seed", 3, "--set", "vars.lr=1e-4", "--", "TOKEN=s3cret", *python(REPORT, *words))
    assert json.loads(cli.read("seen")) == [["--seed", "3", "--json", "1e-4", "$HOME; x", "--", ""], "s3cret"]
    assert "s3cret" not in cli.dir("python").manifest_file.path.read_text()


def test_a_script_needs_neither_dashes_nor_python_and_up_points_here(cli):
    cli.write("ppo.py", "import sys; open('seen', 'w').write(str(sys.argv[1:]))")
    assert "rlaunch run -- python ppo.py" in cli.refused("up", "ppo.py")
    assert "Give the command" in cli.refused("run")
    cli.run("run", "-m", "child", "ppo.py", "--seed", "1")
    assert cli.read("seen") == "['--seed', '1']" and cli.status("ppo")["task"] == "ppo.py"


@pytest.mark.parametrize("mode", ["tmux", "nohup"])
def test_a_run_that_is_refused_stopped_or_broken_leaves_no_process(cli, mode):
    cli.run("run", "-m", mode, "--dry-run", "--", *SLEEP)
    cli.refused("run", "-m", mode, "--set", "no_such_key=1", "--", *SLEEP)
    assert cli.leftovers() == []
    assert cli.json("run", "-m", mode, "--", *SLEEP)["state"] == "running"
    cli.run("down", "sleep")
    assert cli.status("sleep")["state"] == "stopped" and cli.leftovers() == []
    assert "it broke" in cli.run("run", "-m", mode, "--", "sh", "-c", "echo it broke; exit 3", code=1).text
