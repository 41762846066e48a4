"""Plays the same buttons on both of Mario's emulators, and compares positions, rewards, deaths and speed."""

import argparse
import time
from collections import Counter

import numpy as np

from rlaunch.envs.make import make_env
from rlaunch.envs.settings import EnvSettings, MarioSettings

NOTHING, RIGHTWARDS = 2, (10, 11, 12, 13)


def recorded_actions(seed: int, steps: int) -> list[int]:
    """Mostly to the right, each held for two steps. nes-py misses the first frame's buttons, so there are none."""
    random = np.random.default_rng(seed)
    chosen = [random.choice([*RIGHTWARDS, *RIGHTWARDS, random.integers(14)]) for _ in range(steps // 2)]
    return [NOTHING, *np.repeat(chosen, 2).tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levels", nargs="+", default=["1-1", "1-2", "1-3", "1-4", "2-2", "4-1"])
    parser.add_argument("--sequences", type=int, default=5)
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    seconds, steps = Counter[str](), Counter[str]()
    for level in options.levels:
        endings: dict[str, list[tuple[int, bool, float, float]]] = {}
        for emulator in ("nes-py", "stable-retro"):
            game = make_env(EnvSettings(f"mario-{level}", mario=MarioSettings(emulator)), [0]).envs[0]
            for seed in range(options.sequences):
                game.reset()
                began, score, length, over = time.process_time(), 0.0, 0, False
                for action in recorded_actions(seed, options.steps):
                    _, reward, over, _ = game.step(action)
                    score, length = score + reward, length + 1
                    if over:
                        break
                seconds[emulator] += time.process_time() - began
                steps[emulator] += length
                endings.setdefault(emulator, []).append((length, over, game.facts()["distance"], score))
        for old, new in zip(*endings.values(), strict=True):
            print(f"{level}: steps, death, distance and score: nes-py {old}, stable-retro {new}", flush=True)
    print({emulator: f"{steps[emulator] / seconds[emulator]:.0f} steps/CPU-s" for emulator in steps})


if __name__ == "__main__":
    main()
