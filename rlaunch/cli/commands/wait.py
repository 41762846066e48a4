"""`rlaunch wait`."""

import time
from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import foreground
from rlaunch.cli.views import sweep as sweep_view
from rlaunch.launch.runner_start import start_runner
from rlaunch.queue.sweep import SweepDir
from rlaunch.runs.presence import is_queued
from rlaunch.runs.status import is_live, read_status


def wait(
    run: options.Run = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after these seconds; exits 124.")] = None,
    as_json: options.Json = False,
) -> None:
    """Wait for a run or a sweep to end. Exits with 1 if it failed, or if a stop had to kill something.

    \b
    Example:
      rlaunch wait pong-a3c && rlaunch eval pong-a3c
    """

    if (found := subject.find(run)).sweep:
        return sweep_view.wait(SweepDir(found.sweep), timeout, as_json)
    chosen, began = found.runs()[0], time.monotonic()
    while is_live(chosen):
        if timeout is not None and time.monotonic() - began > timeout:
            output.fail(f"{chosen.name} is still going after {timeout:g} s.", 124)
        if is_queued(chosen):
            start_runner()  # there is none after a reboot
        time.sleep(0.2)
    foreground.finish(read_status(chosen), as_json)
