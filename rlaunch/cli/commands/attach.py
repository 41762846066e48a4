"""`rlaunch attach`."""

import os
import subprocess
import sys

from rlaunch.cli import options, output, subject
from rlaunch.common.errors import RunError
from rlaunch.runs.status import is_live, read_status


def attach(run: options.Run = None, process: options.ProcessName = None) -> None:
    """Open a run's tmux session. In other modes, follow its logs.

    \b
    Examples:
      rlaunch attach
      rlaunch attach pong-feudal worker-3
    """
    from rlaunch.cli.views import foreground
    from rlaunch.cli.views.following import Follower

    found, process = subject.find_with_process(run, process)
    chosen = found.runs()[0]
    tmux = chosen.tmux.read()
    if tmux and tmux.server.is_alive() and sys.stdin.isatty() and sys.stdout.isatty():
        from rlaunch.launch.executors.tmux import prepare_attach

        # Without TMUX, tmux agrees to open inside another tmux.
        environ = {name: value for name, value in os.environ.items() if name != "TMUX"}
        if subprocess.run(prepare_attach(chosen, tmux, process), env=environ).returncode and tmux.server.is_alive():
            raise RunError("tmux could not open the session here. `rlaunch logs -f` shows the output.")
    else:
        if is_live(chosen):
            output.note("There is no tmux session or no terminal, so these are the logs. q leaves the run going.")
        Follower(found, process, sys.stdout).follow(last_lines=20, interactive=True)
    foreground.finish(read_status(chosen), False)
