"""Where the `rlaunch` command begins."""

import sys

from rlaunch.cli import app
from rlaunch.common.signals import exit_on_stop_signals


def main() -> None:
    if sys.argv[1:2] in (["up"], ["run"], ["train"], ["resume"], ["rerun"]):
        exit_on_stop_signals()
    app.main()


if __name__ == "__main__":
    main()
