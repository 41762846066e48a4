"""`rlaunch resume`."""

from rlaunch.cli import options
from rlaunch.runs import home
from rlaunch.runs.status import is_live


def resume(
    flags: options.RunFlags,
    run: options.Run = None,
    mode: options.Mode = None,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Continue an ended run from its latest checkpoint.

    \b
    Example:
      rlaunch resume pong-a3c --steps 4e6 --workers 4
    """
    from rlaunch.cli.views import foreground
    from rlaunch.cli.views.plan import announce_commands
    from rlaunch.launch import resuming

    chosen = home.choose_run(run, prefer=lambda candidate: not is_live(candidate))
    planned = resuming.resume(chosen, flags.overrides(), mode, trust=trust, announce=announce_commands)
    foreground.accompany(planned, as_json)
