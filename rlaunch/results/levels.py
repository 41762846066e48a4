"""Generalisation tests on Procgen: which levels to try, and a picture of the result."""

import re
from pathlib import Path
from typing import Any

from rlaunch.common.errors import UserError

MAX_INTERVALS = 1000


def parse_start_levels(text: str) -> list[int]:
    words = [word for word in re.split(r"[,\s]+", text) if word]
    if wrong := next((word for word in words or ["''"] if not re.fullmatch(r"0|[1-9][0-9]{0,8}", word)), None):
        raise UserError(f"--start-levels: {wrong} is no level. Write whole numbers, such as 100,1000,10000.")
    if len(words) > MAX_INTERVALS:
        raise UserError(f"--start-levels takes up to {MAX_INTERVALS} levels. Give fewer, and a larger --num-levels.")
    return list(dict.fromkeys(map(int, words)))


def margin(score: dict[str, Any]) -> float:
    interval = score["confidence_interval"]
    return (interval[1] - interval[0]) / 2 if interval else 0


def write_plot(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    tests, train, figure = result["intervals"], result["mean_return"], Figure((8, 4), 110, layout="constrained")
    axes = figure.add_subplot(xlabel="first test level", ylabel="mean return, with 95% intervals")
    starts, means = [str(test["start_level"]) for test in tests], [test["mean_return"] for test in tests]
    axes.errorbar(starts, means, [margin(test) for test in tests], fmt="o", capsize=4, label="test")
    axes.axhline(train, color="C1", label="train")
    axes.axhspan(train - margin(result), train + margin(result), color="C1", alpha=0.15)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
