"""The first window of a run's tmux session: `top`, which no key closes by accident."""

import os
import signal
import time
from pathlib import Path

from rlaunch.runs.marks import KEEPER_MARK
from rlaunch.runs.rundir import RunDir

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.pop("COLUMNS", None)  # the caller's describe another terminal
    os.environ.pop("LINES", None)
    time.sleep(0.5)  # the run's own processes get the CPU first
    from rlaunch.cli.views.dashboard import Dashboard

    Dashboard(RunDir(Path(os.environ[KEEPER_MARK])), can_quit=False).run_until_quit()
