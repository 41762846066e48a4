"""Searches."""

import json
import math
from pathlib import Path

import pytest
from harness import eventually

from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.queue import search
from rlaunch.queue.definition import parse_space, template
from rlaunch.queue.search import Search, Trials, as_settings, best_trial
from rlaunch.runs.files import Record


class Study:
    """A search whose record is written and read back at each step, as the runner's is across kills."""

    def __init__(self, record, wanted, steps):
        self.search, self._file, self.record = wanted, record, record.read() or Trials(full_steps=steps)
        self.trials = self.record.trials

    def draw(self):
        self.trials.append(search.draw(self.search, self.trials, 0))
        return self.trials[-1].drawn

    def judge(self, index, curve):
        return search.judge(self.search, self.record, self.trials[index], curve)

    def close(self, index, curve, has_finished):
        search.close(self.search, self.record, self.trials[index], curve, has_finished)
        self.judge(index, curve)
        self._file.write(self.record)


@pytest.fixture
def open_study(tmp_path):
    def reopen(*space, steps=80, **options):
        wanted = Search(space=parse_space(space or ["x=uniform(0,1)"]), trials=99, **options)
        return Study(Record(tmp_path / "trials.json", Trials), wanted, steps)

    return reopen


def line(height, last=80):
    return [(step, height * step) for step in range(5, last + 1, 5)]


def run_trial(study, height):
    study.draw()
    index = len(study.trials) - 1
    last = next((step for step in range(5, 80, 5) if study.judge(index, line(height, step))), 80)
    study.close(index, line(height, last), has_finished=last == 80)
    return study.trials[index].state, last


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_better_half_goes_on_even_if_the_search_is_rebuilt_for_each_trial(open_study, sign):
    results = [run_trial(open_study(prune=True, minimize=sign < 0), sign * height) for height in (5, 4, 3, 6, 1, 5.5)]
    # The second has too few rivals. The last is second of six at the first point, and second of four after that.
    assert results == [("finished", 80)] * 2 + [("pruned", 10), ("finished", 80), ("pruned", 10), ("finished", 80)]
    study = open_study()
    assert best_trial(Search(space={}, trials=6, minimize=sign < 0), study.trials) == 3


def test_without_steps_the_first_finished_trial_gives_the_length(open_study):
    study = open_study(prune=True, steps=None)
    assert [run_trial(study, height)[1] for height in (5, 4, 3)] == [80, 80, 10]


def test_a_trial_with_no_number_is_pruned_or_fails(open_study):
    study = open_study(prune=True)
    assert run_trial(study, math.nan) == ("pruned", 10)
    for index, curve in enumerate(([], line(math.inf)), 1):
        study.draw()
        study.close(index, curve, has_finished=True)
    assert [trial.reason for trial in open_study().trials[1:]] == ["it logged no return", "its return is not finite"]


def test_draws_keep_to_their_ranges_never_repeat_and_learn(open_study):
    space = ("x=LogUniform( 1e-4, 1 )", "n=int(1,8)", "c=choice([1,2],b)")
    study = None
    for index in range(30):
        study = open_study(*space) if index % 7 == 0 else study
        study.draw()
        study.close(index, [(1, -abs(math.log10(study.trials[index].drawn["x"]) + 3))], has_finished=True)
    drawn = [as_settings(trial.drawn) for trial in study.trials]
    assert len({one["x"] for one in drawn}) == 30 and all(1e-4 <= float(one["x"]) <= 1 for one in drawn)
    assert {one["c"] for one in drawn} == {"[1,2]", "b"} and {one["n"] for one in drawn} <= set("12345678")
    # Random draws would be 1.25 powers of ten from the best, on average.
    assert sum(-trial.value for trial in study.trials[15:]) / 15 < 0.7


@pytest.mark.parametrize("limit", [3e-3, 1e-4])
def test_a_search_turns_away_from_what_crashed(open_study, limit):
    study = open_study("x=loguniform(1e-5,1e-2)")
    for index in range(50):
        works = (x := study.draw()["x"]) <= limit
        study.close(index, [(1, -((math.log10(x) + 3) ** 2))] * works, has_finished=works)
    # The best value lies beside the crashes, or among them. Random draws would lose 17% and 67%.
    assert sum(trial.state == "failed" for trial in study.trials[20:]) / 30 <= (0.17 if limit > 1e-3 else 0.4)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_no_setting_is_repeated_while_another_is_untried(open_study, sampler):
    study = open_study("a=choice(1,2,3)", "b=int(1,5)", sampler=sampler)
    for index in range(15):
        study.close(index, [(1, study.draw()["b"])], has_finished=True)
    assert len({str(trial.drawn) for trial in study.trials}) == study.search.size() == 15


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps=1,2", "takes KEY=DISTRIBUTION"),
        ("steps=unifrom(1,2)", "Did you mean 'uniform'"),
        ("steps=int(8,1)", "lower one first"),
        ("steps=int(1,nan)", "must be finite"),
        ("steps=int(1)", "two numbers"),
        ("steps=int(1,2.5)", "whole numbers"),
        ("steps=choice()", "needs values"),
        ("agent.gamma=loguniform(0,1)", "above 0"),
        ("agent.gamma=uniform(0.9,2)", "agent.gamma"),
        ("agent.rollout=uniform(2,8)", "agent.rollout"),
        ("agent.gama=uniform(0,1)", "Did you mean 'gamma'"),
    ],
)
def test_a_bad_range_is_refused_before_any_trial(text, message):
    with pytest.raises(UserError, match=message):
        template(lambda cell: load.load_profile(load.locate("cartpole-a3c"), cell), parse_space([text]))


# The trials' heights are in the order of their numbers. The second fails, and the low one goes on until it is stopped.
TRIAL = """
number=${1##*-}; height=$(echo 5 0 4 1 6 | cut -d' ' -f$number)
[ $height = 0 ] && exit 3
trap 'echo $1 >> saved; exit' TERM
echo step=10 return=$height
while [ $height = 1 ] || [ -e pause$number ]; do sleep 0.1; done
echo step=80 return=$height
"""


def test_a_search_prunes_outlasts_failures_continues_and_ends_in_a_profile(cli):
    pattern = r"metrics.pattern=step=(?P<step>\d+) return=(?P<value>\S+)"
    flags = ["--search", "vars.x=uniform(0,1)", "--trials", 5, "--prune", "--parallel", 1, "--name", "s"]
    flags += ["--set", pattern, "--set", "metrics.window=1", "--on-end", "cat > end-$RLAUNCH_STATE.json"]
    command = ["--", "sh", "-c", TRIAL, "sh", "{run_name}", "{vars.x}"]
    pause = cli.write("pause3", "")
    cli.run("sweep", *flags, "--detach", *command)
    eventually(cli.dir("s-3").progress.read, 120)
    cli.run("sweep", "s", "--stop")
    drawn = [trial["settings"] for trial in json.loads(cli.read("end-stopped.json"))["trials"]]
    pause.unlink()

    shown = cli.run("sweep", *flags, *command).stdout
    result = json.loads(cli.read("end-finished.json"))
    assert [trial["state"] for trial in result["trials"]] == ["finished", "failed", "finished", "pruned", "finished"]
    assert [trial["settings"] for trial in result["trials"][:3]] == drawn
    assert cli.read("saved").split() == ["s-3", "s-4"] and "pruned" in cli.status("s-4")["reason"]
    assert [len(cli.dir(f"s-{number}").manifest().launches) for number in range(1, 6)] == [1, 1, 2, 1, 1]
    best = result["best"]
    assert (best["run"], best["value"]) == ("s-5", 6)
    assert "s-2 failed, with vars.x=" in shown and f"rlaunch up {result['best_profile']}" in shown
    assert "RLAUNCH_STATE" not in Path(result["best_profile"]).read_text()
    assert cli.json("up", result["best_profile"], "-n")["processes"][0]["argv"][-1] == best["settings"]["vars.x"]
