"""`rlaunch resume`."""

from rlaunch.cli import options
from rlaunch.runs import home
from rlaunch.runs.status import is_live


def resume(
    flags: options.RunFlags,
    run: options.Run = None,
    mode: options.Mode = None,
    as_json: options.Json = False,
) -> None:
    """Continue an ended run from its latest checkpoint.

    \b
    Example:
      rlaunch resume pong-a3c --steps 4e6 --workers 4
    """
    from rlaunch.cli.views import foreground
    from rlaunch.launch import start

    chosen = home.choose_run(run, prefer=lambda candidate: not is_live(candidate))
    foreground.accompany(start.resume(chosen, flags.overrides(), mode), as_json)
