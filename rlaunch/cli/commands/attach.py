"""`rlaunch attach`."""

import os
import subprocess
import sys
import time

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import foreground
from rlaunch.cli.views.following import Follower
from rlaunch.common.errors import RunError
from rlaunch.launch.executors.tmux import prepare_attach
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live, read_status

RECENT_LINES = 20
CLOSING_SECONDS = 5.0


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def attach_to(run: RunDir, process: str | None) -> None:
    live, tmux = is_live(run), run.tmux.read()
    if live and tmux and tmux.server.is_alive() and _has_terminal():
        # Without TMUX, tmux agrees to open inside another tmux.
        environ = {name: value for name, value in os.environ.items() if name != "TMUX"}
        client = subprocess.run(prepare_attach(run, tmux, process), env=environ)
        if client.returncode and tmux.server.is_alive() and not run.outcome.path.exists():
            raise RunError("tmux could not open the session here. `rlaunch logs -f` shows the output.")
        deadline = time.monotonic() + CLOSING_SECONDS  # a run's session closes just before the run has ended
        while run.outcome.path.exists() and is_live(run) and time.monotonic() < deadline:
            time.sleep(0.05)
    else:
        if live:
            output.note("There is no tmux session or no terminal, so these are the logs. q leaves the run going.")
        Follower(run, process, sys.stdout).follow(RECENT_LINES, interactive=True)
    foreground.finish(read_status(run), False)


def attach(run: options.Run = None, process: options.ProcessName = None) -> None:
    """Open a run's tmux session. In other modes, follow its logs. Of a sweep's runs, you choose one.

    \b
    Examples:
      rlaunch attach
      rlaunch attach pong-feudal worker-3
    """
    found, process = subject.find_with_process(run, process)
    if not found.sweep:
        attach_to(found.runs()[0], process)
    elif _has_terminal():
        from rlaunch.cli.dashboard.app import Dashboard

        if chosen := Dashboard(found).run():
            attach_to(chosen, process)
    else:
        Follower(found, process, sys.stdout).follow(RECENT_LINES)
