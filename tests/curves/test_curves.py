"""The numbers that rlaunch reports of what a script has logged."""

import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from script_runs import EPISODES, ScriptRun, line
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer

from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.curves.follower import ScriptFollower
from rlaunch.curves.printed import PrintedRows, open_log
from rlaunch.curves.reading import Curves
from rlaunch.curves.store import CurveWriter
from rlaunch.doctor.learning import script_curve_checks
from rlaunch.results.comparison import compare
from rlaunch.results.reading import Run
from rlaunch.runs import logs, metrics
from rlaunch.runs.records import Progress


@pytest.fixture
def script(tmp_path):
    return ScriptRun(tmp_path / "run")


def logged(run, tag=EPISODES):
    return Run(run).curve(tag)


def warnings(run):
    checks = script_curve_checks(run, stored_profile(run), has_ended=True)
    return {check.name: check.detail for check in checks if check.status == "warn"}


@pytest.mark.parametrize(
    "tag, settings, expected",
    [
        (EPISODES, [], 20),
        (EPISODES, ["metrics.window=4"], 60),
        ("rollout/ep_rew_mean", [], 210),
        ("reward/reward", [], 210),
        ("test/returns_stat/mean", [], 210),
        ("score", ["metrics.tag=score"], 20),
        ("Eval/AverageReturn", ["metrics.tag=Eval/AverageReturn"], 210),
        ("demeanour", ["metrics.tag=demeanour"], 20),
    ],
)
def test_the_return_is_a_mean_over_a_window_unless_the_tag_is_a_mean(script, tag, settings, expected):
    script.set(*settings)
    run = script.log([(step, 10) for step in range(199)] + [(199, 210)], tag).log([(500, 3)], "loss").finish()
    assert Run(run).status["mean_return"] == compare([run]).runs[0].final_return == expected
    assert Run(run).curve()[-1] == Curves(run).sample()[-1] == (199, expected)


def test_a_threshold_is_crossed_by_the_mean_and_not_by_a_lucky_episode(script):
    values = [500] + [0] * 30 + [500] + [0] * 30 + [100] * 20
    (result,) = compare([script.log(enumerate(values)).finish()], threshold=50).runs
    assert (result.steps_to_threshold, result.seconds_to_threshold) == (71, 72)  # the tenth of the hundreds


def test_writers_side_by_side_make_one_curve(script):
    for number in range(1, 51):
        script.log([(100 * number, 1)], folder="actor-0").log([(100 * number - 50, 3)], folder="actor-1")
    run = script.finish()
    assert logged(run) == [(50 * number, 3 if number % 2 else 1) for number in range(1, 101)]
    assert Run(run).status["mean_return"] == 2


def test_a_late_writer_of_one_value_takes_nothing_away(script):
    script.log(line(1, 100)).finish()
    assert logged(script.log([(0, 7)], folder="late").finish()) == [(0, 7), *line(1, 100)]


@pytest.mark.parametrize("file", ["1", "2"])
def test_a_later_phase_that_counts_from_zero_follows_the_first(script, file):
    run = script.log(line(1, 30)).log(line(1, 20, gain=-1), file=file).finish()
    assert logged(run) == line(1, 30) + [(3000 + step, value) for step, value in line(1, 20, gain=-1)]


def test_a_linked_folder_is_read_and_its_events_are_kept(script, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (script.dir.output / "events").symlink_to(scratch)
    (scratch / "circle").symlink_to(script.dir.path)
    script.log(line(1, 5)).finish()
    shutil.rmtree(scratch)
    assert logged(script.finish()) == line(1, 5)
    assert len(list(script.dir.events.rglob("*tfevents*"))) == 1


def test_a_resume_from_a_checkpoint_replaces_only_what_came_after_it(script):
    script.log(line(1, 50)).finish()
    assert logged(script.resume().log(line(41, 60, gain=2), file="2").finish()) == line(1, 40) + line(41, 60, gain=2)


def test_a_resume_that_starts_from_zero_keeps_the_longer_curve_until_it_has_come_as_far(script):
    script.log(line(1, 100)).finish()
    run = script.resume().log(line(1, 10, gain=2), file="2").finish()
    assert logged(run) == line(1, 100) and metrics.read_all(run)[-1].step == 10_000
    assert Run(run).status["step"] == 1000 and "started again" in warnings(run)["restart"]
    compared = compare([run])
    assert compared.runs[0].final_return == 90.5 and "earlier, longer curve" in compared.notes[0]
    assert logged(script.log(line(11, 120, gain=2), file="2").finish()) == line(1, 120, gain=2)


def test_a_resume_can_name_another_tag(script):
    script.log(line(1, 5), "mean_score").finish()
    script.set("metrics.tag=mean_score")
    assert Run(script.resume().finish()).status["mean_return"] == 5


def test_nan_shows_as_nan_at_its_true_step_and_every_file_is_valid_json(script):
    run = script.log(line(1, 50) + line(51, 100, gain=math.nan)).log([(1, math.inf)], "loss").finish()
    status, compared = Run(run).status, compare([run])
    assert math.isnan(status["mean_return"]) and (status["step"], status["non_finite_return"]) == (10_000, "nan")
    assert "first at step 5,100" in warnings(run)["nan"] and "loss" in warnings(run)["scalars"]
    assert math.isnan(compared.groups[0].final_return) and "diverged" in compared.notes[0]
    for text in [*run.metrics.read_text().splitlines(), *(path.read_text() for path in run.path.rglob("*.json"))]:
        json.loads(text, parse_constant=pytest.fail)


def test_a_tag_that_never_appears_is_reported_with_what_was_found(script):
    script.set("metrics.tag=train/scor")
    run = script.log(line(1, 5), "train/score", folder="logs/tb").log(line(1, 5), "loss", folder="logs/tb").finish()
    assert all(part in warnings(run)["metrics"] for part in ("only loss, train/score", "logs/tb", "Did you mean"))
    assert Run(run).status["mean_return"] is None and "has logged no return" in compare([run]).notes[0]
    assert compare([run], metric="loss").groups[0].final_value == 3
    with pytest.raises(UserError, match="Did you mean 'loss'"):
        Run(run).curve("los")


def test_a_file_that_grows_by_single_bytes_gives_each_value_once(script, tmp_path):
    whole = (ScriptRun(tmp_path / "other").log(line(1, 3)).dir.output / "events/events.out.tfevents.1").read_bytes()
    follower = ScriptFollower(script.dir)
    with (script.dir.output / "events.out.tfevents.1").open("wb", buffering=0) as file:
        for byte in whole:
            file.write(bytes([byte]))
            follower.finish()
    assert logged(script.dir) == line(1, 3)


def test_tensors_and_zeros_are_scalars_too(script):
    writer = Writer(str(script.dir.output))
    for step, value in line(0, 3):
        writer.add_scalar(EPISODES, value, step)
    writer.close()
    assert logged(script.log([(1, 0)], "zero").finish()) == line(0, 3) and logged(script.dir, "zero") == [(1, 0)]


def test_a_long_curve_is_sampled_for_status_and_whole_for_compare(script):
    run = script.log(line(1, 3000)).finish()
    rows = metrics.read_all(run)
    assert len(rows) <= 501 and all(row.mean_return == row.step / 100 - 9.5 for row in rows if row.step >= 2000)
    assert compare([run], threshold=1234.5).runs[0].steps_to_threshold == 124_400


def test_a_fault_in_reading_is_reported_and_loses_nothing(script, capsys):
    script.log(line(1, 5)).finish()
    points = script.dir.path / "scalars" / "0.points"
    kept = points.rename(points.with_name("aside"))
    points.mkdir()
    script.log(line(6, 9)).finish()
    assert "IsADirectoryError" in warnings(script.dir)["metrics"] and "Traceback" in capsys.readouterr().err
    points.rmdir()
    kept.rename(points)
    assert logged(script.finish()) == line(1, 9) and not warnings(script.dir)


def test_printed_returns_become_a_curve_that_tensorboard_reads(script):
    script.set(r"metrics.pattern='step (?P<step>[\d,]+): (?P<value>\S+)'", "metrics.window=2")
    script.dir.log("main").write_bytes(b"start\r\n\x1b[32mstep 1,000: -1.5\x1b[0m\r\nstep 2000: oops\nstep 3000: 2e1,")
    run = script.finish()
    assert Run(run).curve() == [(1000, -1.5), (3000, 9.25)]
    scalars = EventAccumulator(str(run.events / "printed" / "main")).Reload().Scalars("printed/return")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(1000, -1.5), (3000, 20)]


def test_no_printed_return_is_lost_when_the_log_is_rotated(script, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 1000)
    script.set(r"metrics.pattern='step=(?P<step>\d+) return=(?P<value>\S+)'")
    log = open_log(script.dir, "main")
    for step, value in line(1, 60):
        log.write(b"Warning: out of bounds\r\n" * 100 + f"step={step} return={value}\r\n".encode())
    assert logged(script.finish(), "printed/return") == line(1, 60)


@given(
    st.lists(st.tuples(st.integers(0, 9000), st.sampled_from([" ", "\r\n", " \x1b[0m"])), max_size=8),
    st.integers(60, 5000),
)
def test_printed_returns_are_found_in_lines_of_any_length_however_the_output_is_cut(gaps, size):
    text = "".join(f"{'.' * dots}step={n} return={n}.125{end}" for n, (dots, end) in enumerate(gaps)).encode() + b"\n"
    reader = PrintedRows(r"step=(?P<step>\d+) return=(?P<value>\S+)")
    rows = [row for at in range(0, len(text), size) for row in reader.feed(text[at : at + size])]
    assert [list(row.values()) for row in rows] == [[n, n + 0.125] for n in range(len(gaps))]


def test_a_progress_bar_that_is_drawn_again_counts_once():
    rows = PrintedRows(r"(?P<step>\d+): (?P<value>\d+)").feed(b"1: 5\r1: 5\r2: 6\r2: 6\r\n2: 6\r\n")
    assert [list(row.values()) for row in rows] == [[1, 5], [2, 6], [2, 6]]


@pytest.mark.parametrize(
    "folders, names, final",
    [
        (
            ["logs/reward_train", "logs/reward_eval", "logs/reward_best"],
            ["reward/train", "reward/eval", "reward/best"],
            None,
        ),
        (["logs/reward_agent_0", "logs/reward_agent_1"], ["reward/agent_0", "reward/agent_1"], None),
        (["logs/train", "logs/eval"], ["reward", "eval/reward"], 0),
        (["player1/tb", "player2/tb"], ["player1/reward", "player2/reward"], None),
    ],
)
def test_series_that_the_script_kept_apart_stay_apart(script, folders, names, final):
    script.set("metrics.tag=reward")
    for step in range(1, 21):
        for value, folder in enumerate(folders):
            script.log([(step, value)], "reward", folder)
    run = script.finish()
    assert [{value for _, value in logged(run, name)} for name in names] == [{value} for value in range(len(names))]
    assert Run(run).status["mean_return"] == final
    assert final is not None or all(name in warnings(run)["metrics"] for name in names)


def test_an_agents_rows_come_back_from_the_store_and_a_resume_cuts_them(script):
    rows = [
        Progress(step, step / 2, 2, step // 10, step / 4 or None, {"loss": -step}, step // 5) for step in range(300)
    ]
    writer = CurveWriter(script.dir, 0)
    for row in rows:
        writer.add(row)
    curves = Curves(script.dir)
    assert curves.rows() == metrics.read_all(script.dir) == rows and curves.names() == ["return", "loss"]
    assert curves.sample("loss", 3) == [(99, -99), (199, -199), (299, -299)] and curves.first("return", 1) == [
        (1, 0.25)
    ]
    CurveWriter(script.dir, 100).add(rows[-1])
    assert Curves(script.dir).rows() == metrics.read_all(script.dir) == [*rows[:101], rows[-1]]


def test_a_run_with_only_its_summary_opens_without_a_write_and_skips_a_torn_line(tmp_path):
    run = ScriptRun(tmp_path / "run", built_in=True).dir
    metrics.append(run, (Progress(step=step, mean_return=1) for step in range(5000)))
    with run.metrics.open("a") as file:
        file.write('{"step": 7')
    steps = [step for step, _ in Curves(run).sample(count=50)]
    assert len(steps) == 50 and steps == sorted(steps) and (steps[0], steps[-1]) == (0, 4999)
    assert not run.scalars.exists()
