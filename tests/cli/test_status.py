"""The list of runs, and labels."""

import time

from harness import RLAUNCH, SLEEP, python
from msgspec.structs import replace
from typer.testing import CliRunner

from rlaunch.cli.app import make_app

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b31m"


def ended(cli, name, code, *flags, days_ago=0, exits=0):
    cli.run("run", "--name", name, "-m", "child", *flags, "--", *python(code), code=exits)
    manifest = cli.dir(name).manifest()
    launches = [replace(launch, time=time.time() - days_ago * 86400) for launch in manifest.launches]
    cli.dir(name).manifest_file.write(replace(manifest, launches=launches))


def printed(cli, *arguments):
    """In this process, which saves starting Python for each."""
    done = CliRunner(env={"RLAUNCH_HOME": str(cli.home)}).invoke(
        make_app(arguments[:1]), arguments, catch_exceptions=False
    )
    assert done.exit_code == 0
    return done.stdout


def listed(cli, *flags):
    return [line.split()[0] for line in printed(cli, "status", *flags).splitlines()[1:]]


def test_runs_are_listed_newest_first_and_filtered(cli, pane):
    ended(cli, "a", "pass", "--label", "baseline", days_ago=3)
    ended(cli, "c", "raise ValueError('no such level')", days_ago=1, exits=1)
    cli.up(cli.profile(job=SLEEP), "--label", "baseline", "--label", "figure 2", name="b")
    cli.write(cli.home / "runs/broken/run.json", "{")
    assert listed(cli) == ["b", "c", "a", "broken"]
    assert listed(cli, "--label", "baseline") == ["b", "a"]
    assert listed(cli, "--label", "baseline", "--label", "figure 2") == listed(cli, "--state", "live") == ["b"]
    assert listed(cli, "--state", "Failed,finished") == ["c", "a"]
    assert listed(cli, "--newer-than", "2d", "--older-than", "12h") == ["c"]
    assert "ValueError: no such level" in printed(cli, "status").splitlines()[2]
    terminal = pane(cli, *RLAUNCH, "status")
    terminal.shows("figure 2", "no such level")
    heading = terminal.screen("-S", "-").splitlines()[0]  # tmux scrolls a line away when the command ends
    assert "started" in heading and "task" in heading
    assert "failed" in cli.refused("status", "--state", "faild")
    assert "90m" in cli.refused("status", "--newer-than", "2")


def test_labels_are_added_and_removed_afterwards(cli):
    ended(cli, "run", "pass", "--label", "first")
    assert printed(cli, "label", "run", "[b]é[/b]", "first") == "run: first, [b]é[/b]\n"
    printed(cli, "label", "run", "--remove", "first")
    assert cli.json("status", "run")["labels"] == ["[b]é[/b]"] and "[b]é[/b]" in printed(cli, "status")
    assert "no label 'first'" in cli.refused("label", "run", "--remove", "first")
    assert "one line" in cli.refused("label", "run", "a\nb")


def test_no_view_prints_escape_sequences_from_a_runs_files(cli, pane):
    ended(cli, "run", "raise ValueError('MARK')", "--label", "MARK", exits=1)
    for path in cli.dir().path.rglob("*.json"):
        path.write_text(path.read_text().replace("MARK", r"seen\u001b]0;title\u0007\u001b[2J\u009b31m"))
    log = cli.dir().log(cli.status()["processes"][0]["name"])
    log.write_text(f"seen{ESCAPES}\n")
    for command in (["status"], ["status", "run"], ["top"], ["label", "run"], ["logs"], ["doctor", "run"], ["wait"]):
        text = cli.run(*command, code=None).text
        assert "seen" in text and not set(text) & set("\x1b\x07\x9b"), command
    terminal = pane(cli, *RLAUNCH, "top")
    terminal.shows("run ● failed", "seen]0;title[2J31m")
    terminal.type("Enter")
    terminal.shows("output of", "seen]0;title[2J31m")
    terminal.tmux("resize-window", "-x", 12, "-y", 4)
    terminal.shows("run ●")
    assert terminal.tmux("display", "-p", "#{pane_title}") != "title\n"
    terminal.type("C-c")
    assert terminal.exit_status() == 0
