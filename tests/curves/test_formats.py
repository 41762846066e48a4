"""CSV files and JSON lines, as libraries write them and as people save them."""

import json
import math
import os
import shutil
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from script_runs import ScriptRun

from rlaunch.cli.commands.compare import curves as curves_command
from rlaunch.common.errors import UserError
from rlaunch.curves import ingest
from rlaunch.curves.follower import ScriptFollower
from rlaunch.curves.reading import Curves, missing_return
from rlaunch.curves.settings import stored_settings
from rlaunch.results.reading import Run

CSV = "step,return,loss\n1000,1.5,0.25\n2000,-2.25,\n3000,1234.5,0.125\n"
RETURNS = [(1000, 1.5), (2000, -2.25), (3000, 1234.5)]


@pytest.fixture
def script(tmp_path):
    return ScriptRun(tmp_path / "run")


def logged(run, name="return"):
    return Curves(run).first(name, 10_000)


def why_none(run):
    return missing_return(Curves(run), stored_settings(run))[0]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.rstrip(),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", "\n\n") + ",,\n",
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", " | "),
        CSV.replace("-2.25", "(2.25)").replace("loss\n", "loss\n(steps),(points),\n"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
        "Results of Monday,,\n\n" + CSV.replace("step,return", "Step, Return"),
        "step;return;loss\n1.000;1,50;0,25\n2.000;-2,25;\n3.000;1.234,50;0,125\n",
        'step,return,loss\n"1,000","1.5",0.25\n"2,000",\u22122.25\n"3,000","1,234.5",1.25E-01\n',
        ',step,note,return,loss\n0,1000,"a,\nb",1.5,0.25\n1,2000,5" disk,-2.25,\n2,3000,,tensor(1234.5),0.125\n',
        "step,return,loss\n1000,1.5,0.25\nreturn,loss,step\n-2.25,,2000\n1234.5,0.125,3000\n",
        "step,tag,value\n1000,return,1.5\n1000,loss,0.25\n2000,return,-2.25\n3000,return,1234.5\n3000,loss,0.125\n",
    ],
)
def test_a_table_gives_the_same_curves_however_it_was_saved(script, text):
    run = script.write("log.csv", text).finish()
    assert logged(run) == RETURNS and logged(run, "loss") == [(1000, 0.25), (3000, 0.125)]


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"), lambda t: t.encode("utf-16")]
)
def test_json_lines_give_the_same_curves_however_they_were_saved(script, save):
    rows = lines(*({"step": step, "train": {"return": value}, "note": "x", "done": True} for step, value in RETURNS))
    run = script.write("log.jsonl", save(rows + "not JSON\n" + lines({"loss": math.nan}))).finish()
    assert logged(run) == RETURNS and Curves(run).names() == ["return", "loss", "step", "train/return"]
    assert repr(logged(run, "loss")) == "[(3000, nan)]"


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(0, 90), max_size=4), st.sampled_from(["log.csv", "log.jsonl"]))
def test_a_log_that_is_half_written_gives_no_half_number(tmp_path_factory, cuts, name):
    script = ScriptRun(tmp_path_factory.mktemp("cut") / "run")
    csv = 'step,note,return\n1000,"a\nb",1.5\n2000,,-2.25\r\n3000,"\u00e9",1234.5\n'
    whole = (csv if name == "log.csv" else lines(*({"step": s, "return": r} for s, r in RETURNS))).encode()
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), len(whole)], strict=True):
        so_far = logged(script.write(name, whole[start:end], "a").follow())
        assert so_far == RETURNS[: len(so_far)]
    assert so_far == RETURNS


def test_the_last_line_of_a_run_that_crashed_counts_only_if_it_was_ended(script):
    assert logged(script.write("log.csv", "step,return\n1,125\n2,12").finish("failed")) == [(1, 125)]


def test_a_long_log_is_read_in_pieces_whatever_the_length_of_its_lines(script, monkeypatch):
    monkeypatch.setattr(ingest, "PIECE_BYTES", 64)
    rows = "".join(f"{step},{'x' * (step % 7 * 40)},{step / 2}\n" for step in range(200))
    assert logged(script.write("log.csv", "step,note,return\n" + rows).finish()) == [(s, s / 2) for s in range(200)]


def test_a_file_that_is_rewritten_with_new_columns_gives_each_value_once(script):
    """As Lightning's is, and Stable-Baselines3's."""
    script.write("version_0/metrics.csv", "train_loss,epoch,step\n0.5,0,49\n0.25,1,99\n").follow()
    script.write("version_0/metrics.csv", "").follow()
    header = "epoch,step,train_loss,val_reward\n"
    run = script.write("version_0/metrics.csv", header + "0,49,0.5,\n1,99,0.25,\n1,99,,7\n2,149,0.125,\n").finish()
    assert logged(run, "train_loss") == [(49, 0.5), (99, 0.25), (149, 0.125)] and logged(run) == [(99, 7)]


@pytest.mark.parametrize("mode", ["a", "w"])
def test_a_restart_from_a_checkpoint_replaces_only_what_came_after_it(script, mode):
    script.write("log.csv", "step,return\n" + "".join(f"{step},1\n" for step in range(1, 51))).finish("stopped")
    script.resume(time.time()).write("log.csv", "step,return\n" + "".join(f"{s},2\n" for s in range(41, 61)), mode)
    assert logged(script.finish()) == [(step, 1 + (step > 40)) for step in range(1, 61)]


def test_dreamers_scores_count_once(script):
    scores = [{"step": step, "episode/score": value} for step, value in RETURNS]
    script.write("scores.jsonl", lines(*scores))
    run = script.write(
        "metrics.jsonl", lines(*scores, {"step": 3500, "train/opt/updates": 3, "fps/policy": 9})
    ).finish()
    assert logged(run) == RETURNS and logged(run, "fps/policy") == [(3500, 9)]


def test_rllibs_two_logs_make_one_curve_by_environment_steps(script):
    header = "training_iteration,env_runners/episode_return_mean,done,hist,num_env_steps_sampled_lifetime,pid"
    rows = [f'{n},{value},False,"[1.0, 2.0]",{step},{n}' for n, (step, value) in enumerate([(500, "nan"), *RETURNS])]
    results = [
        {
            "env_runners": {"episode_return_mean": value, "later": 1},
            "num_env_steps_sampled_lifetime": step,
            "config": {"lr": 1},
        }
        for step, value in RETURNS
    ]
    run = (
        script.write("t/progress.csv", "\r\n".join([header, *rows, ""]))
        .write("t/result.json", lines(*results))
        .finish()
    )
    assert logged(run) == RETURNS and Run(run).status["mean_return"] == 1234.5
    assert "env_runners/later" in Run(run).metrics and "config/lr" not in Run(run).metrics


def test_monitor_files_count_the_steps_of_all_their_environments(script):
    start = '#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\n'
    script.write("0.monitor.csv", start + "1.0,10,0.1\n3.0,20,0.3\n").write("1.monitor.csv", start + "2.0,15,0.2\n")
    run = script.write("eval/monitor.csv", start + "9.0,5,0.2\n").finish()
    assert logged(run) == [(20, 1), (30, 2), (60, 3)] and logged(run, "eval/monitor/r") == [(5, 9)]


@pytest.mark.parametrize(
    "header, rows, steps",
    [
        ("episode,steps", ["1,30", "2,12", "3,40", "4,9"], [1, 2, 3, 4]),
        ("episode,steps", ["1,200", "2,200", "3,200"], [1, 2, 3]),
        ("episode,steps", ["1,30", "2,42", "3,42", "4,90"], [30, 42, 42, 90]),
        ("step,total_steps", ["1,10", "2,20"], [10, 20]),
        ("lr,length", ["1,30", "1,12"], [1, 2]),
    ],
)
def test_the_step_is_the_column_that_counts_up(script, header, rows, steps):
    script.write("log.csv", f"{header},reward\n")
    for row in rows:
        run = script.write("log.csv", f"{row},1\n", "a").follow()
    assert logged(run) == [(step, 1) for step in steps]


def test_rows_that_a_column_sets_apart_stay_apart(script):
    run = script.write("log.csv", "step,split,score\n1,train,1\n1,eval,10\n2,train,2\n").finish()
    assert logged(run) == [(1, 1), (2, 2)] and logged(run, "eval/score") == [(1, 10)]


def test_an_unclear_step_or_return_is_named_and_can_be_chosen_after_the_end(script, capsys):
    run = script.write("log.csv", "frame,step,reward,score\n4,1,1,10\n8,2,2,20\n").finish()
    assert "log.csv is not read, because its step could be frame or step" in why_none(run)
    curves_command([str(run.path)], step="frame")
    assert "the return could be any of reward, score" in why_none(run) and Run(run).status["mean_return"] is None
    curves_command([str(run.path)], tag="score", window=1)
    assert Run(run).curve() == [(4, 10), (8, 20)] and "the latest value of 'score'" in capsys.readouterr().out
    curves_command([str(run.path)], step="step")
    with pytest.raises(UserError, match=r"is as it was.*Did you mean 'score'"):
        curves_command([str(run.path)], tag="scor")
    assert Run(run).curve() == [(1, 10), (2, 20)] and Run(run).status["mean_return"] == 20


def test_a_file_or_a_pattern_can_be_chosen_after_the_end(script, tmp_path):
    script.dir.log("main").write_text("at 5 got 7\n")
    (tmp_path / "other.dat").write_text("# step return\n1 3\n2 5\n")
    run = script.write("log.csv", CSV).finish()
    curves_command([str(run.path)], pattern=r"at (?P<step>\d+) got (?P<value>\d+)")
    assert Run(run).curve() == [(5, 7)]
    curves_command([str(run.path)], file=str(tmp_path / "other.dat"))
    assert Run(run).curve() == [(1, 3), (2, 4)] and logged(run, "loss") == [(1000, 0.25), (3000, 0.125)]


def reported(script, path, earlier=0):
    """What the hook does when the script opens this file."""
    script.dir.written_files.mkdir(exist_ok=True)
    (script.dir.written_files / f"{path.stem}-{earlier}").symlink_to(path)
    return script


def test_rows_of_other_runs_in_the_same_file_are_not_taken(script, tmp_path):
    (path := tmp_path / "results.csv").write_text(CSV + "1,7,7\n")
    run = reported(script, path, earlier=len(CSV)).finish()
    path.write_text(CSV + "1,7,7\n2,8,8\n")
    curves_command([str(run.path)], tag="loss")
    assert logged(run) == logged(run, "loss") == [(1, 7)]


def test_a_glob_takes_only_the_runs_own_file(script, tmp_path):
    for name, value in (("mine", 1), ("theirs", 2)):
        (tmp_path / f"{name}.csv").write_text(f"step,score\n1,{value}\n")
    script.set("metrics.file='*.csv'")
    assert logged(reported(script, tmp_path / "mine.csv").finish()) == [(1, 1)]


def test_a_file_that_two_live_runs_write_is_neither_ones_result(tmp_path, monkeypatch):
    monkeypatch.setenv("RLAUNCH_HOME", str(tmp_path))
    (path := tmp_path / "progress.csv").write_text(CSV)
    runs = [reported(ScriptRun(tmp_path / name, id=name), path).dir for name in "ab"]
    followers = [ScriptFollower(run) for run in runs]
    for follower in [*followers, *followers]:
        path.write_text(path.read_text() + "4000,1,1\n")
        list(follower.one_pass(last=False))
    assert [Run(run).status["mean_return"] for run in runs] == [None, None]
    assert "the run b wrote to it at the same time" in why_none(runs[0])


def test_a_later_choice_reads_the_runs_own_file_and_not_what_has_taken_its_place(tmp_path):
    copy, project = tmp_path / "copy", tmp_path / "project"
    (folder := copy / project.relative_to("/")).mkdir(parents=True)
    (folder / "log.csv").write_text("frame,step,score\n4,1,7\n")
    run = reported(ScriptRun(tmp_path / "run", working_copy=str(copy)), folder / "log.csv").finish()
    shutil.rmtree(copy)
    copy.symlink_to("/")
    project.mkdir()
    (project / "log.csv").write_text("frame,step,score\n4,1,99\n8,2,99\n")
    curves_command([str(run.path)], step="frame")
    assert logged(run) == [(4, 7)]


def test_a_named_file_that_the_run_never_wrote_is_not_its_result(tmp_path):
    (tmp_path / "log.dat").write_text(CSV)
    os.utime(tmp_path / "log.dat", (1, 1))
    run = ScriptRun(tmp_path / "run", "python t.py", "metrics.file=log.dat").finish()
    assert "log.dat, names no log of this run" in why_none(run)


def test_a_new_pattern_takes_no_printed_table_twice(script):
    table = "-------\n| time/ | |\n|    total_timesteps | {0} |\n| loss | {0} |\n-------\nat {0} got 7\n"
    script.dir.log("main").write_text(table.format(1) + table.format(2))
    run = script.finish()
    curves_command([str(run.path)], pattern=r"at (?P<step>\d+) got (?P<value>\d+)")
    assert logged(run) == [(1, 7), (2, 7)] and logged(run, "loss") == [(1, 1), (2, 2)]
