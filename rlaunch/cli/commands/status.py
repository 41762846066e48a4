"""`rlaunch status`."""

from rlaunch.cli import hosts, listing, options, output, subject
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import UserError
from rlaunch.runs import home
from rlaunch.runs.status import RunStatus, read_status


def _print_as_json(statuses: list[RunStatus], filters: listing.Filters) -> None:
    """Scripts expect every field to be true, so a damaged run is only mentioned, unless it is asked for."""
    for status in statuses:
        if status.state == listing.DAMAGED:
            output.note(str(status.reason))
    output.print_json([status for status in statuses if status.state != listing.DAMAGED or filters.states])


def status(filters: listing.Filters, run: options.Run = None, as_json: options.Json = False) -> None:
    """Show one run's processes and progress, or list a sweep's runs or all runs, newest first.

    \b
    Examples:
      rlaunch status
      rlaunch status --label baseline --state failed --newer-than 2d
      rlaunch status pong-feudal --json
    """
    passes = filters.predicate()
    found = None if run is None else subject.find(run)
    runs = found.runs() if found else home.all_runs()
    if found and not found.sweep:
        if filters:
            raise UserError(f"'{run}' is one run, and filters choose among several. Leave out one or the other.")
        one = read_status(runs[0])
        if as_json:
            return output.print_json(one)
        return output.console().print(status_view.run_view(one, listing.settings_of(runs).get(one.name, "")))
    every = hosts.with_remote(list(map(listing.status_or_damaged, runs)), found.sweep if found else None)
    statuses = list(filter(passes, every))
    if as_json:
        _print_as_json(statuses, filters)
    elif statuses:
        status_view.print_runs(listing.newest_first(statuses), listing.settings_of(runs))
    elif every:
        print(f"None of the {len(every)} run(s) fits these filters.")
    else:
        print(f"The sweep {run} has no runs yet." if found else status_view.NO_RUNS)
