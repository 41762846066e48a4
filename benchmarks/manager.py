"""Does FeUdal's manager matter? A3C, FeUdal, and FeUdal without the manager's loss, on a delayed reward."""

import argparse

from common import private_home, rlaunch

VARIANTS = {"a3c": "agent.name=a3c", "feudal": "agent.name=feudal", "no-manager": "agent.feudal.manager_weight=0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `rlaunch sweep`.")
    parser.add_argument("--seeds", type=int, default=5)
    options, passed_on = parser.parse_known_args()
    with private_home():
        for name, setting in VARIANTS.items():
            arguments = ("--name", name, "--seeds", options.seeds, "--workers", 1, "--set", setting, *passed_on)
            rlaunch("sweep", "walk-feudal", *arguments)
        print(rlaunch("compare", *VARIANTS))


if __name__ == "__main__":
    main()
