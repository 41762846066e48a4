"""`rlaunch resume`."""

from rlaunch.cli import options
from rlaunch.cli.views import foreground
from rlaunch.cli.views import sweep as sweep_view
from rlaunch.cli.views.plan import announce_commands
from rlaunch.queue import submit, sweep
from rlaunch.runs import home
from rlaunch.runs.status import is_live


def resume(
    flags: options.RunFlags,
    run: options.Run = None,
    mode: options.Mode = None,
    queue: options.Queue = False,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Continue an ended run from its latest checkpoint, or a sweep.

    \b
    Example:
      rlaunch resume pong-a3c --steps 4e6 --workers 4
    """
    if folder := sweep.named(run):
        sweep_view.resume(folder, flags.overrides(), flags.on_end, mode, as_json)
        return
    chosen = home.choose_run(run, prefer=lambda candidate: not is_live(candidate))
    planned = submit.resume(chosen, flags.overrides(), mode, queued=queue, trust=trust, announce=announce_commands)
    foreground.accompany(planned, as_json)
