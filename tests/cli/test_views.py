"""What the terminal shows."""

import pytest
from harness import RLAUNCH, python

from rlaunch.curves.reading import Curves

pytestmark = pytest.mark.xdist_group("judging")


def test_top_draws_a_scripts_losses(cli):
    logs = "\n".join([
        "from tensorboard.summary import Writer",
        "writer = Writer('events')",
        "for step in range(1, 1001):",
        "    writer.add_scalar('charts/episodic_return', step, step)",
        "    writer.add_scalar('losses/value_loss', 1000 - step, step)",
        "writer.close()",
    ])  # fmt: skip
    cli.run("run", "--name", "run", "-m", "child", "--", *python(logs))
    points = Curves(cli.dir()).sample("losses/value_loss", 100)
    assert points == [(step, 1000 - (max(step - 19, 1) + step) / 2) for step in range(10, 1001, 10)]  # means of 20
    beside_the_return = [row[67:] for row in cli.run("top").stdout.splitlines()]
    assert any("⠀" < character <= "⣿" for character in "".join(beside_the_return))


def test_piped_and_no_color_output_is_plain(swept, pane):
    for command in (["top"], ["status"], ["status", "s-1"], ["compare", "s"], ["up", "--help"]):
        assert "\x1b" not in swept.run(*command).text
    for no_color, is_blue in (("1", False), (None, True)):
        terminal = pane(swept, *RLAUNCH, "status", env={"NO_COLOR": no_color})
        terminal.shows("s-4")
        assert ("\x1b[34m" in terminal.screen("-e", "-S", "-")) == is_blue


def test_a_sweeps_name_works_where_a_runs_does(swept, pane):
    names = ["s-1", "s-2", "s-3", "s-4"]
    statuses = swept.json("status", "s")
    assert [status["name"] for status in statuses] == names
    rates = [line.split()[2:4] for line in sorted(swept.run("status", "s").stdout.splitlines()[1:])]
    assert sorted(seed for _, seed in rates) == ["seed=0", "seed=0", "seed=1", "seed=1"]
    assert len({rate for rate, _ in rates}) == 2 and rates[0][0].startswith("learning_rate=")
    assert swept.json("wait", "s")["finished"] == 4
    assert list(swept.json("label", "s")) == names
    assert "s-3 ps | " in swept.run("logs", "s", "-n", 1).stdout.replace("ps       |", "ps |")
    assert {check["name"].split()[0] for check in swept.json("doctor", "s")["checks"]} == set(names)
    assert "0 live runs" in swept.refused("scale", "s", "-w", 2)
    best = max(statuses, key=lambda status: status["mean_return"])["name"]
    terminal = pane(swept, *RLAUNCH, "watch", "s")
    terminal.shows(f"{best} at step")
    terminal.type("q")
    assert terminal.exit_status() == 0


def test_completion_version_and_help(swept):
    def complete(words):
        env = {"_RLAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "2"}
        return swept.run(env=env).stdout.split()

    assert complete("rlaunch eval s-") == ["s-1", "s-2", "s-3", "s-4"]
    assert complete("rlaunch up pong-f") == ["pong-feudal"]
    assert swept.run("--version").stdout.startswith("rlaunch 0.")
    assert "rlaunch up pong-feudal --workers 8" in swept.run("up", "--help").stdout
