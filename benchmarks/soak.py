"""Seeded kills and freezes in all three loops, in users' own scripts and in a sweep. Exits with 1 on any harm."""

import argparse
import sys

from soak_agents import soak_agent
from soak_scripts import soak_scripts, soak_sweep

# How many of each thousand faults a part gets. An agent's process takes seconds to start again.
SHARES = {"cartpole-a3c": 100, "cartpole-ppo": 100, "cartpole-r2d2": 100, "scripts": 550, "sweep": 150}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(SHARES), help=f"any of {', '.join(SHARES)}; default: all")
    parser.add_argument("--faults", type=int, default=1000, help="over all five parts")
    parser.add_argument("--burst", type=int, default=6, help="the most faults before a run is left to recover")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mode", default="nohup")
    options, harmed = parser.parse_args(), []
    for part in options.parts:
        total = SHARES[part] * options.faults // 1000
        print(f"{part}: {total} faults", flush=True)
        if part == "scripts":
            is_sound = soak_scripts(total, options.burst, options.seed, options.mode)
        elif part == "sweep":
            is_sound = soak_sweep(total, options.seed, options.mode)
        else:
            is_sound = soak_agent(part, total, options.burst, options.seed, options.mode)
        harmed += [part] * (not is_sound)
    sys.exit(f"Harm in: {', '.join(harmed)}" if harmed else 0)


if __name__ == "__main__":
    main()
