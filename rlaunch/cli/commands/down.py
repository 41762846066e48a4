"""`rlaunch down`."""

from contextlib import suppress
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import RunError, UserError
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live, read_status

REASON = "`rlaunch down` was run"


def _needs_stopping(run: RunDir) -> bool:
    """--all leaves the runs of other machines alone. One that has vanished may have left processes."""
    try:
        return not is_elsewhere(run) and not run.is_copy() and (is_live(run) or not run.outcome.read())
    except (UserError, OSError) as error:
        output.note(f"{run.name} is damaged: {error}")
        return is_live(run)


def down(
    run: options.Run = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every live run.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process.

    \b
    Example:
      rlaunch down pong-feudal
    """
    from rlaunch.cli.views import status as status_view
    from rlaunch.launch.shutdown import stop_run

    if every and run:
        raise UserError("Name a run or give --all, not both.")
    targets = [r for r in home.all_runs() if _needs_stopping(r)] if every else [home.choose_run(run, prefer=is_live)]
    console, problems = output.console(), []
    for chosen in targets:
        with suppress(UserError, OSError):  # all begin to save at once, and the loop below reports any trouble
            if every and read_status(chosen).state in ("running", "stalled"):
                chosen.end("stopped", REASON)
    for chosen in targets:
        try:
            stop_run(chosen, REASON)
            status = read_status(chosen)
        except (UserError, OSError) as error:
            problems.append(str(error))
            continue
        console.print(status_view.headline(status), status_view.progress_line(status), sep="\n", soft_wrap=True)
    if problems:
        raise RunError("\n".join(problems))
