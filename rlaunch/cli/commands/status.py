"""`rlaunch status`."""

from rlaunch.cli import options, output
from rlaunch.common.errors import RunError
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, read_status


def readable_statuses() -> list[RunStatus]:
    statuses = []
    for run in home.all_runs():
        try:
            statuses.append(read_status(run))
        except RunError as error:
            output.note(str(error))
    return statuses


def status(run: options.Run = None, as_json: options.Json = False) -> None:
    """Show one run's processes and progress, or all runs.

    \b
    Examples:
      rlaunch status
      rlaunch status pong-feudal --json
    """
    found = readable_statuses() if run is None else read_status(home.find_run(run))
    if as_json:
        output.print_json(found)
    elif not found:
        print("There are no runs yet. Start one with `rlaunch up PROFILE`.")
    else:
        from rlaunch.cli.views import status as status_view

        view = status_view.runs_table(found) if isinstance(found, list) else status_view.run_view(found)
        output.console().print(view)
