"""The dashboard, driven by its keys in a real terminal of 80 by 24."""

import math
import re

import pytest
from harness import RLAUNCH, SLEEP, eventually
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.cli.dashboard import charts

COUNTS = "seq -f 'line %g' 500; echo '[b]Loss[/b] is nan'; until [ -e more ]; do sleep 0.1; done; echo later; sleep 600"


def has_curve(screen):
    return any("⠀" < character <= "⣿" for character in screen)


def hides(terminal, text):
    eventually(lambda: text not in terminal.screen())


def answer(terminal, key, question, *keys):
    terminal.type(key)
    terminal.shows(question)
    terminal.type(*keys)


@pytest.mark.xdist_group("judging")
def test_runs_are_filtered_opened_and_compared(swept, pane):
    terminal = pane(swept, *RLAUNCH, "top")
    terminal.shows("4 runs", "s-4 ● finished", "learning_rate=0.003 seed=1", "100%", "q quit")
    eventually(lambda: has_curve(terminal.screen()))
    terminal.type("Down")
    terminal.shows("s-3 ● finished")
    terminal.type("Enter")
    assert has_curve(terminal.shows("s-3 ● finished", "worker-0", "losses", "100%", "output of ps"))
    terminal.type("Escape")
    terminal.shows("4 runs", "s-3 ● finished")

    terminal.type("/", "SEED=0 finished", "Enter")
    assert "seed=1" not in terminal.shows("2 of 4 runs", "s-1", "s-2")
    terminal.type("s")
    terminal.shows("sweep s: 4 runs", "return of 4 runs, with s-4 in bold")
    terminal.type("Down")  # s-4 is flat, and may hide the other flat curve whole
    terminal.shows("with s-3 in bold")

    def colours_of_curves():
        return set(re.findall(r"\x1b\[(3[0-7])m(?:\x1b\[4\dm)? *[⠁-⣿]", terminal.screen("-e")))

    eventually(lambda: len(colours_of_curves()) == 2)  # one for each learning rate
    terminal.type("Escape")
    terminal.shows("2 of 4 runs")
    terminal.type("/", "q")
    terminal.shows("No run fits")
    terminal.type("Escape")
    terminal.shows("─ 4 runs")
    terminal.type("?")
    terminal.shows("open the run", "show the run's sweep", "quit, and leave the runs going")
    terminal.type("q")
    hides(terminal, "open the run")
    terminal.type("q")
    assert terminal.exit_status() == 0


def test_a_log_is_followed_scrolled_and_searched(cli, pane):
    cli.up(cli.profile(quiet=SLEEP, job=["sh", "-c", COUNTS]))
    terminal = pane(cli, *RLAUNCH, "top", "run")
    terminal.shows("output of quiet")
    terminal.type("j")
    terminal.shows("output of job", "[b]Loss[/b] is nan")
    terminal.type("l")
    terminal.shows("run job", "line 500")
    cli.write("more", "")
    terminal.shows("later")
    terminal.type("g")
    assert "line 500" not in terminal.shows("line 1\n")
    terminal.type("PageDown")
    terminal.shows("line 30")
    terminal.type("/", "line 25", "Enter")
    terminal.shows("match 11 of 11", "line 259")
    terminal.type(*"n" * 10)
    terminal.shows("match 1 of 11", "line 24")
    terminal.type("N")
    terminal.shows("match 2 of 11", "line 249")
    terminal.type("Escape")
    hides(terminal, "match")
    terminal.type("Escape")
    terminal.shows("output of job")
    terminal.type("/", "[b]loss")
    terminal.shows("match 1 of 1")


def test_processes_and_the_run_are_restarted_or_stopped_only_after_a_yes(cli, pane):
    cli.up(cli.profile(job={"command": SLEEP, "count": 12, "restart": "on-failure"}))
    cli.until_restarted("job-10", cli.kill("job-10"))
    cli.write(cli.home / "runs/broken/run.json", "{")
    driver = cli.write("tools/nvidia-smi", "#!/bin/sh\necho '37 %, 512 MiB'")
    driver.chmod(0o755)
    terminal = pane(cli, f"PATH={driver.parent}", *RLAUNCH, "top")
    terminal.shows("run ● running", "damaged")
    terminal.type("Enter")
    screen = terminal.shows("12 processes", "gpu0 37% 512MiB", "latest error: job-10 was killed", "1 restart")
    assert re.search(r"job-10 +running +\d+% cpu +\d+ MiB +1 restart", screen)

    others, old = cli.process("job-0")["pid"], cli.process("job-11")["pid"]
    terminal.type("G")
    terminal.shows("output of job-11")
    answer(terminal, "r", "Restart job-11?", "y")
    cli.until_restarted("job-11", old)
    answer(terminal, "x", "Stop job-11?", "y")
    eventually(lambda: re.search(r"job-11 +stopped", terminal.screen()))
    terminal.type("r")  # starting ends nothing, so it needs no yes
    cli.until_restarted("job-11", old)
    assert cli.process("job-0")["pid"] == others

    answer(terminal, "d", "Save and stop the run run?", "Enter", "n")
    hides(terminal, "Save and stop")
    assert cli.status()["state"] == "running"
    answer(terminal, "d", "Save and stop the run run?", "y")
    terminal.shows("run ● stopped", "from the dashboard")
    terminal.type("Escape")
    eventually(lambda: re.search(r"run +stopped", terminal.screen()))
    cli.run("label", "run", "kept")
    terminal.shows("kept")


VALUES = st.floats(allow_nan=False, allow_infinity=False) | st.just(math.nan)
POINTS = st.lists(st.tuples(st.integers(0, 10**15), VALUES), max_size=20)


@given(st.lists(POINTS, max_size=3), st.integers(20, 200), st.integers(2, 50))
def test_any_curves_fill_exactly_their_cells(curves, width, height):
    if drawn := [charts.Curve(points, "") for points in map(charts.finite, curves) if points]:
        lines = charts.chart(drawn, width, height)
        assert [line.cell_len for line in lines[:-1]] == [width] * (height - 1)
        assert has_curve("".join(line.plain for line in lines))
