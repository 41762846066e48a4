"""`rlaunch scale`."""

import time

from rlaunch.cli import options, output, subject
from rlaunch.common.errors import UserError
from rlaunch.runs.status import read_status


def scale(run: options.Run = None, workers: options.Workers = None) -> None:
    """Add or remove workers in a live run.

    \b
    Example:
      rlaunch scale pong-a3c --workers 4
    """
    from rlaunch.cli.views import foreground
    from rlaunch.launch import scaling

    if workers is None:
        raise UserError("Say how many workers to have: --workers N.")
    chosen = subject.live_run(run)
    for notice in scaling.scale(chosen, workers).notices:
        output.note(notice)
    while not (status := read_status(chosen)).has_ended:
        if all(p.optional or p.state not in ("waiting", "starting", "restarting") for p in status.processes):
            break
        time.sleep(0.1)
    foreground.finish(status, False, f"workers: {workers}")
