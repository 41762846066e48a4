"""Weights & Biases sweep files."""

import json
import math
import statistics

import pytest
import yaml

from rlaunch.common.errors import UserError
from rlaunch.config.load import amend, parse_assignment
from rlaunch.config.placeholders import fill_command
from rlaunch.queue import search
from rlaunch.queue.definition import Asked, define
from rlaunch.queue.search import Trial, Trials
from rlaunch.queue.wandb_file import with_derived_vars

GRID = """
program: train.py
method: grid
parameters:
  lr: {values: [1e-5, 0.01]}
  anneal: {values: [true, false]}
  name: {value: "{seed} 1"}
"""


@pytest.fixture
def read(tmp_path):
    def sweep_of(text, **flags):
        (path := tmp_path / "sweep.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
        return define(path, [], Asked(**flags), None, None, print)

    return sweep_of


def argv(job):
    words = fill_command(job.processes["main"].command, {f"vars.{name}": text for name, text in job.vars.items()})
    return words[words.index("python") :]


@pytest.mark.parametrize(
    ("macro", "first", "last"),
    [
        ("args", "--anneal=True|--lr=1e-05|--name={seed} 1", "--anneal=False|--lr=0.01|--name={seed} 1"),
        ("args_no_boolean_flags", "--anneal|--lr=1e-05|--name={seed} 1", "--lr=0.01|--name={seed} 1"),
        ("args_no_hyphens", "anneal=True|lr=1e-05|name={seed} 1", "anneal=False|lr=0.01|name={seed} 1"),
        (
            "args_json",
            '{"anneal": true, "lr": 1e-05, "name": "{seed} 1"}',
            '{"anneal": false, "lr": 0.01, "name": "{seed} 1"}',
        ),
    ],
)
def test_a_grid_gives_the_arguments_that_the_agent_would(read, monkeypatch, macro, first, last):
    monkeypatch.setenv("TASK", "Pong")
    jobs = read(
        GRID + f"command: ['${{env}}', python, '${{program}}', '${{envvar:TASK}}-v5', --cuda, '${{{macro}}}']"
    ).jobs
    assert len(jobs) == 4
    assert [argv(jobs[0]), argv(jobs[3])] == [
        ["python", "train.py", "Pong-v5", "--cuda", *one.split("|")] for one in (first, last)
    ]


def test_a_later_change_of_a_parameter_reaches_its_other_forms(read):
    job = with_derived_vars(amend(read(GRID).jobs[0], [parse_assignment("vars.lr=3e-7")]))
    assert yaml.safe_load(job.vars["_config"])["lr"] == {"value": 3e-7}


def test_each_distribution_draws_what_it_names(read):
    parameters = {
        "whole": {"min": 2, "max": 4},
        "logs": {"distribution": "log_uniform", "min": -9, "max": -7},
        "batch": {"distribution": "q_log_uniform_values", "min": 32, "max": 256, "q": 8},
        "normal": {"distribution": "normal", "mu": 10, "sigma": 2},
        "beta": {"distribution": "beta", "a": 9, "b": 1},
        "mostly": {"values": ["b", "a"], "probabilities": [0.9, 0.1]},
        "net": {"parameters": {"layers": {"values": [[64, 64]]}}},
    }
    file = {"program": "t.py", "method": "bayes", "metric": {"name": "loss"}, "run_cap": 60, "parameters": parameters}
    sweep = read(json.dumps(file))
    assert (sweep.total, sweep.minimize, sweep.jobs[0].metrics.tag) == (60, True, "loss")
    trials = []
    for _ in range(60):
        trials.append(search.draw(sweep.search, trials, 0))
    drawn = {name: [trial.drawn[f"vars.{name}"] for trial in trials] for name in list(parameters)[:-1]}
    assert set(drawn["whole"]) == {2, 3, 4} and all(-9 <= math.log(value) <= -7 for value in drawn["logs"])
    assert all(isinstance(value, int) and value % 8 == 0 and 32 <= value <= 256 for value in drawn["batch"])
    assert (
        statistics.mean(drawn["normal"]) == pytest.approx(10, abs=0.8) and 1.4 < statistics.stdev(drawn["normal"]) < 2.6
    )
    assert statistics.mean(drawn["beta"]) == pytest.approx(0.9, abs=0.04) and drawn["mostly"].count("b") > 45
    for number, trial in enumerate(trials):
        trial.state, trial.value = "finished", number
    assert "--net={'layers': [64, 64]}" in argv(sweep.trial_job(search.draw(sweep.search, trials, 0).drawn))


def test_hyperband_keeps_the_best_third_at_each_band_and_a_target_ends_the_search(read):
    stops = "early_terminate: {type: hyperband, max_iter: 27, s: 2}\nmetric: {name: loss, target: 0.5}"
    wanted, record = read(GRID + stops).search, Trials()
    assert (wanted.bands, wanted.trials, wanted.sampler) == ((3, 9), 4, "grid")
    stopped = []
    for loss in (2, 4, 3, 9):
        record.trials.append(search.draw(wanted, record.trials, 0))
        stopped.append(search.judge(wanted, record, record.trials[-1], list(enumerate([loss] * 4))))
    assert stopped == [False, True, False, True] and len({str(trial.drawn) for trial in record.trials}) == 4
    counts = [search.trial_count(wanted, [Trial(drawn={}, state="finished", value=loss)]) for loss in (0.6, 0.4)]
    assert counts == [4, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method: grid", "method: grdi", "method"),
        ("values: [1e-5, 0.01]", "min: 0.1, max: 0.2", "a grid cannot try every value of lr"),
        ("values: [1e-5, 0.01]", "valeus: [1]", "unknown field `valeus`"),
        ("values: [1e-5, 0.01]", "distribution: unifrom", "Did you mean 'uniform'"),
        ("values: [1e-5, 0.01]", "min: 9, max: 1", "lower one first"),
        ("grid\nparameters:", "bayes\nparameters:\n  x: {min: 0.0, max: 1.0}", "Add --trials N"),
        ("program: train.py", "", "names no `program`"),
        ("program: train.py", "command: ['${envvar:NOT_SET_HERE}']", "NOT_SET_HERE, which is not set"),
        ("program: train.py", "command: ['${arg}']", "unknown macro"),
        ("method: grid", "method: grid\nearly_terminate: {type: hyperband}", "needs `min_iter`"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, old, new, message):
    with pytest.raises(UserError, match=message):
        read(GRID.replace(old, new))


def test_a_script_that_reads_only_wandb_config_is_swept_with_no_account(cli):
    pytest.importorskip("wandb")
    cli.write(
        "train.py",
        "import wandb\nwith wandb.init() as run:\n    run.log({'loss': 9})\n    run.log({'loss': run.config.lr * 2})",
    )
    cli.write(
        "s.yaml", "program: train.py\nmethod: bayes\nmetric: {name: loss}\nparameters:\n  lr: {values: [1e-5, 3]}"
    )
    best = cli.json("sweep", "s.yaml", "--parallel", 2)["search"]["best"]
    assert (best["settings"], best["value"]) == ({"vars.lr": "1e-05"}, pytest.approx(2e-5))
