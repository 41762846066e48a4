"""`doctor` on one screen."""

from harness import RLAUNCH, SLEEP
from hypothesis import given
from hypothesis import strategies as st

from rlaunch.cli.views.checks import fitted_rows
from rlaunch.doctor.check import ok, warn


@given(st.lists(st.integers(1, 60), max_size=60), st.integers(40, 200), st.integers(8, 60))
def test_passed_checks_fit_any_screen_and_a_warning_stays_whole(lengths, width, height):
    passed = [ok(f"check {index}", "word " * length) for index, length in enumerate(lengths)]
    rows = fitted_rows([*passed, warn("cores", "too few " * 10 + "indeed", "buy more")], width, height)
    assert len(rows) <= height and all(row.cell_len <= width for row in rows)
    text = " ".join(" ".join(row.plain for row in rows).split())
    assert "warn cores: " + "too few " * 10 + "indeed fix: buy more" in text


def test_doctor_of_many_processes_fits_80_by_24(cli, pane):
    cli.up(cli.profile(job={"command": SLEEP, "count": 20}))
    terminal = pane(cli, *RLAUNCH, "doctor")
    assert terminal.exit_status() == 0
    screen = terminal.shows("Checked run run", "processes: job-0, job-1", "--verbose")
    assert screen.startswith("Checked")
    assert "process job-19: pid" in cli.run("doctor").stdout
