"""Attaching to a run: tmux's panes, and the logs where there is no tmux."""

import os
import subprocess

import libtmux
import psutil
from harness import RLAUNCH, SLEEP, eventually, python
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.launch.executors import tmux_layout
from rlaunch.launch.executors.tmux import own_panes
from rlaunch.launch.executors.tmux_layout import Candidate, plan_layout

GREETS = ["sh", "-c", 'echo "I am $RLAUNCH_PROCESS"; exec sleep 600']


def panes(cli):
    return own_panes(libtmux.Server(socket_path=cli.status()["tmux_socket"]))


def windows(cli):
    """The panes' names, by window."""
    found = {}
    for name, pane in panes(cli).items():
        found.setdefault(pane.window_id, []).append(name)
    return list(found.values())


def dashboard_processes(cli):
    return psutil.Process(int(panes(cli)["overview"].pane_pid)).children()


def test_with_layout_windows_attach_opens_the_overview_from_inside_tmux(cli, pane):
    cli.write(".tmux.conf", "set -g prefix C-a\nrun-shell 'touch hacked'\n")
    profile = cli.profile(settings={"layout": "windows"}, pong=GREETS, **{"pong-2": SLEEP})
    cli.up(profile, mode="tmux", name="é-run", env={"LC_ALL": "C", "SHELL": "/bin/false"})
    terminal = pane(cli, *RLAUNCH, "attach", size=(200, 50), env={"HOME": str(cli.folder)})
    terminal.shows("é-run ● running", "overview   pong   pong-2", "C-a d: detach")
    terminal.type("S-Right")
    eventually(lambda: terminal.screen().startswith("I am pong\n"))
    terminal.type("F12")
    assert terminal.exit_status() == 0 and cli.status("é-run")["state"] == "running"
    assert not (cli.folder / "hacked").exists()


def test_panes_stand_beside_the_dashboard_through_resizes_restarts_and_scaling(cli, pane):
    workers = {"command": GREETS, "count": "{workers}", "restart": "on-failure"}
    cli.up(cli.profile(server=GREETS, worker=workers), "-w", 2, mode="tmux")
    alone = [["overview"], ["server"], ["worker-0"], ["worker-1"]]
    assert windows(cli) == alone and dashboard_processes(cli) == []

    terminal = pane(cli, *RLAUNCH, "attach", size=(200, 50))
    terminal.shows("run ● running", "─ server ─", "I am server", "─ worker-1 ─", "I am worker-1")
    server_pid, old = cli.process("server")["pid"], cli.process("worker-0")["pid"]
    panes(cli)["worker-0"].kill()
    cli.until_restarted("worker-0", old)
    eventually(lambda: windows(cli) == [["overview", "server", "worker-0", "worker-1"]])
    cli.until(lambda status: status["by_name"]["worker-1"]["pid"])
    old = cli.process("worker-1")["pid"]
    cli.dir().record("worker-1").read().supervisor.signal(9)  # its pane is replaced, and not the window around it
    cli.until_restarted("worker-1", old)
    eventually(lambda: windows(cli) == [["overview", "server", "worker-0", "worker-1"]])
    cli.run("scale", "--workers", 3)
    terminal.shows("I am worker-2", "─ worker-2 ─")
    cli.run("scale", "--workers", 2)
    terminal.tmux("resize-window", "-x", 80, "-y", 24)
    eventually(lambda: windows(cli) == [["overview", "server"], ["worker-0"], ["worker-1"]])
    terminal.shows("run ● running", "I am server")

    terminal.type("q")
    assert terminal.exit_status() == 0 and cli.process("server")["pid"] == server_pid
    eventually(lambda: windows(cli) == alone and dashboard_processes(cli) == [])


def test_attach_shows_a_process_whole_and_reopens_a_closed_dashboard(cli, pane):
    cli.up(cli.profile(first=GREETS, second=GREETS), mode="tmux")
    pane(cli, *RLAUNCH, "attach", size=(200, 50)).shows("─ second ─")
    whole = pane(cli, *RLAUNCH, "attach", "second", size=(200, 50))
    eventually(lambda: whole.screen().startswith("I am second\n"))
    assert windows(cli) == [["overview", "first"], ["second"]]
    panes(cli)["overview"].kill()
    pane(cli, *RLAUNCH, "attach", size=(200, 50)).shows("run ● running", "─ first ─", "─ second ─")
    assert [process["restarts"] for process in cli.status()["processes"]] == [0, 0]


def test_q_is_typed_to_a_script_that_has_the_focus(cli, pane):
    cli.up(cli.profile(job=["sh", "-c", 'echo ready; read -r line; echo "got $line"; exec sleep 600']), mode="tmux")
    terminal = pane(cli, *RLAUNCH, "attach", size=(200, 50))
    terminal.shows("run ● running", "ready", "(q: detach)")
    terminal.type("S-Down")
    eventually(lambda: panes(cli)["job"].pane_active == "1")
    terminal.type("quit", "Enter")
    assert "(q: detach)" not in terminal.shows("got quit")


def test_a_run_that_ends_while_attached_says_how(cli, pane):
    cli.up(cli.profile(job=GREETS), mode="tmux")
    terminal = pane(cli, *RLAUNCH, "attach")
    terminal.shows("run ● running")
    cli.run("down")
    assert terminal.exit_status() == 0
    eventually(lambda: "run stopped" in terminal.screen("-S", "-"))


@given(st.integers(1, 400), st.integers(1, 150), st.lists(st.booleans(), max_size=30))
def test_a_layout_fills_its_room_and_leaves_every_pane_readable(width, height, full_screen):
    wanted = {str(index): Candidate(str(index), kind) for index, kind in enumerate(full_screen)}
    columns, rows = plan_layout(width, height, list(wanted.values()))
    assert all(count >= wanted[name].min_rows for name, count in rows.items())
    if rows and columns:
        assert sum(rows.values()) == height and width - columns > tmux_layout.MIN_DASHBOARD_COLUMNS
    elif rows:
        assert height - sum(rows.values()) >= tmux_layout.MIN_DASHBOARD_ROWS


def test_a_large_terminal_shows_the_server_the_first_workers_and_htop():
    workers = [Candidate(f"worker-{index}") for index in range(8)]
    layout = plan_layout(200, 48, [Candidate("ps"), workers[0], Candidate("htop", True), *workers[1:]])
    assert list(layout.rows) == ["ps", *(f"worker-{index}" for index in range(5)), "htop"]


def test_a_tmux_that_is_too_old_for_libtmux_gives_nohup_mode_and_says_why(cli):
    old = cli.write("old/tmux", "#!/bin/sh\necho tmux 2.7\n")
    old.chmod(0o755)
    env = {"PATH": f"{old.parent}{os.pathsep}{cli.env['PATH']}"}
    said = cli.run("up", cli.profile(job=GREETS), "--name", "run", env=env).stderr
    assert "tmux 2.7 is too old" in said and "3.2a" in said and "nohup mode" in said
    assert (cli.status()["mode"], cli.status()["state"]) == ("nohup", "running")


def test_logs_shows_a_bar_as_it_moves_and_q_quits(cli, pane):
    steps = "for n in 10 60; do printf '\\r%s%% done' $n; until [ -e $n ]; do sleep 0.1; done; done"
    cli.up(cli.profile(job=["sh", "-c", steps]))
    terminal = pane(cli, *RLAUNCH, "logs", "-f")
    terminal.shows("job | 10% done")
    cli.write("10", "")
    assert "10%" not in terminal.shows("job | 60% done")
    terminal.type("q")
    assert terminal.exit_status() == 0 and cli.status()["state"] == "running"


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
