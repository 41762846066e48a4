"""Means over a window, the interquartile mean and its interval, against worked numbers."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from script_runs import ScriptRun

from rlaunch.common.errors import UserError
from rlaunch.results.aggregates import bootstrap_interval, interquartile_mean, parse_ranges
from rlaunch.results.comparison import compare
from rlaunch.results.reading import trailing_means

SCORES = st.floats(-1e6, 1e6)


def trimmed(scores):
    cut = len(scores) // 4
    return np.mean(sorted(scores)[cut : len(scores) - cut])


@given(st.lists(SCORES | st.just(math.nan), max_size=30), st.integers(1, 12))
def test_a_trailing_mean_holds_its_window_and_nothing_else(values, window):
    expected = [np.mean(values[max(end - window, 0) : end]) for end in range(1, len(values) + 1)]
    assert trailing_means(np.array(values), window).tolist() == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_the_interquartile_mean_of_worked_examples():
    assert interquartile_mean([[5, 8, 4, 38], [8, 6, 9, 7], [7, 3, 1, 6]]) == pytest.approx(6.5)
    assert interquartile_mean([[1, 2, 9]]) == pytest.approx(4)
    # A task with twice the runs counts no more than the other.
    assert interquartile_mean([[0, 0, 0, 0], [1, 1]]) == pytest.approx(0.5)
    assert math.isnan(interquartile_mean([[1, 2, 3, math.nan]]))


@given(st.integers(1, 6).flatmap(lambda runs: st.lists(st.lists(SCORES, min_size=runs, max_size=runs), min_size=1)))
def test_with_equal_numbers_of_runs_it_is_the_trimmed_mean_of_all_scores(by_task):
    assert interquartile_mean(by_task) == pytest.approx(trimmed(np.ravel(by_task)), abs=1e-6)


def test_the_interval_is_that_of_every_possible_draw_within_the_tasks():
    by_task = [[0.1, 0.5, 0.6, 0.95], [2.0, 2.3, 3.1, 0.3]]
    draws = itertools.product(*(itertools.product(scores, repeat=4) for scores in by_task))
    exact = np.sort([first + second for first, second in draws])[:, 2:6].mean(axis=1)
    low, high = bootstrap_interval(by_task)
    assert np.percentile(exact, 2) <= low <= np.percentile(exact, 3)
    assert np.percentile(exact, 97) <= high <= np.percentile(exact, 98)
    assert bootstrap_interval([[1, 1], [5, 5]]) == pytest.approx((3, 3))  # no draw crosses from task to task
    assert bootstrap_interval([[1, 2], [5]]) is None


def test_tasks_are_scaled_before_they_are_pooled(tmp_path):
    finals = {"A": [2, 4], "B": [100, 1000]}
    runs = [
        ScriptRun(tmp_path / f"{task}{seed}", f"python t.py --env {task} --seed {seed}")
        .log([(1, 0), (2, final)], "rollout/ep_rew_mean")
        .finish()
        for task, scores in finals.items()
        for seed, final in enumerate(scores)
    ]
    assert compare(runs).aggregates[0].iqm == pytest.approx((0.5 + 1) / 2)  # of 0.5, 1, 0.1 and 1
    given_ranges = parse_ranges(["A=0,10", "B=-1000,1e3"])
    assert compare(runs, ranges=given_ranges).aggregates[0].iqm == pytest.approx((0.4 + 0.55) / 2)
    with pytest.raises(UserError, match="no run has the task 'C'"):
        compare(runs, ranges={"C": (0, 1)})


@pytest.mark.parametrize("text", ["A", "A=1", "A=1,1", "=0,1", "A=0,inf"])
def test_a_range_that_is_none_is_refused(text):
    with pytest.raises(UserError, match="such as Pong=-21,21"):
        parse_ranges([text])
