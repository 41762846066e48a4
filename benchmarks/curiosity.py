"""Curiosity: whether it solves the sparse maze (`maze`), and what it costs in Doom and Mario (`cost`)."""

import argparse
import random
import time
from collections.abc import Callable

import psutil
from common import cpu_seconds, measure_speed, private_home, rlaunch, up

VARIANT = "agent.curiosity.variant"
MAZES = {"plain": [], "noise": ["env.options.noise=true"], "television": ["env.options.television=true"]}
MAZE_RUNS = {"a3c-plain": [f"{VARIANT}=none"]} | {
    f"{variant}-{maze}": [f"{VARIANT}={variant}", *options]
    for variant in ("action", "state")
    for maze, options in MAZES.items()
}


def maze(seeds: int) -> None:
    for name, settings in MAZE_RUNS.items():
        rlaunch("sweep", "maze-icm", "--name", name, "--seeds", seeds, *(f"--set={setting}" for setting in settings))
    print(rlaunch("compare", *MAZE_RUNS))


def bare_doom() -> Callable[[], object]:
    from rlaunch.envs.doom import REPEAT, start_engine

    engine = start_engine(0)
    buttons = [[1, 0, 0, 0], [0, 1, 0, 0]]
    return lambda: (
        engine.new_episode() if engine.is_episode_finished() else engine.make_action(random.choice(buttons), REPEAT)
    )


def bare_mario() -> Callable[[], object]:
    from rlaunch.envs.mario import ACTIONS, REPEAT, console

    nes = console()
    nes.enter(1, 1)
    return lambda: [nes.advance(buttons) for buttons in [random.choice(ACTIONS)] * REPEAT]


def bare_speed(step: Callable[[], object], seconds: float) -> float:
    processes = [psutil.Process(), *psutil.Process().children()]
    before, deadline, count = cpu_seconds(processes), time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        step()
        count += 1
    return count / (cpu_seconds(processes) - before)


def cost(seconds: float) -> None:
    for profile, make_step in (("doom-icm-very-sparse", bare_doom), ("mario-icm", bare_mario)):
        bare, speeds = bare_speed(make_step(), seconds / 3), []
        for variant in ("none", "action"):
            speeds.append(measure_speed(up(profile, "--set", f"{VARIANT}={variant}"), seconds).per_cpu_second)
            rlaunch("down")
        plain, curious = speeds
        print(
            f"{profile}: steps per CPU-second: emulator {bare:,.0f}, A3C {plain:,.0f} ({plain / bare:.0%}), "
            f"ICM {curious:,.0f} ({curious / bare:.0%}). ICM costs {plain / curious:.2f}x A3C."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["maze", "cost"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    with private_home():
        maze(options.seeds) if options.part == "maze" else cost(options.seconds)


if __name__ == "__main__":
    main()
