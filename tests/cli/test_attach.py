"""Attaching to a run."""

import subprocess

from harness import RLAUNCH, SLEEP, eventually, python


def test_attach_opens_the_overview_from_inside_tmux(cli, pane):
    cli.write(".tmux.conf", "set -g prefix C-a\nrun-shell 'touch hacked'\n")
    cli.up(cli.profile(pong=python("print('I am pong'); input()"), **{"pong-2": SLEEP}), mode="tmux", name="é-run")
    terminal = pane(cli, *RLAUNCH, "attach", env={"HOME": str(cli.folder)})
    terminal.shows("é-run running", "pong-2", "overview", "C-a d: detach")
    terminal.type("S-Right")
    terminal.shows("I am pong")
    terminal.type("F12")
    assert terminal.exit_status() == 0 and cli.status("é-run")["state"] == "running"
    pane(cli, *RLAUNCH, "attach", "é-run", "pong").shows("I am pong")
    assert not (cli.folder / "hacked").exists()


def test_attach_and_logs_follow_a_nohup_run(cli, pane):
    cli.up(
        cli.profile(job=python("import os, time\nwhile not os.path.exists('go'): time.sleep(0.1)\nprint('the end')"))
    )
    terminal, follower = pane(cli, *RLAUNCH, "attach"), cli.spawn("logs", "job", "-f", stdout=subprocess.PIPE)
    terminal.shows("these are the logs")
    cli.write("go", "")
    assert follower.communicate()[0].startswith(b"the end\n")
    assert terminal.exit_status() == 0
    eventually(lambda: "job | the end" in terminal.screen("-S", "-"))
