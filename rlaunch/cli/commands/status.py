"""`rlaunch status`, `logs` and `label`: what is known of runs."""

import sys
from typing import Annotated

import typer

from rlaunch.cli import hosts, listing, options, output, subject
from rlaunch.cli.views import status as status_view
from rlaunch.common.errors import RunError, UserError, suggest
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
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


def logs(
    run: options.Run = None,
    process: options.ProcessName = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends, or q is pressed.")] = False,
    lines: Annotated[int | None, typer.Option("--lines", "-n", min=0, help="Only each log's last lines.")] = None,
) -> None:
    """Print the output of a run or a sweep, also after it has ended.

    \b
    Example:
      rlaunch logs pong-feudal worker-0 -f
    """
    from rlaunch.cli.views.following import Follower

    follower = Follower(*subject.find_with_process(run, process), sys.stdout)
    if follow:
        follower.follow(lines)
    else:
        follower.show(lines, finish=True)


def _labels_of(run: RunDir) -> list[str]:
    if (labels := run.labels.read()) is None and run.labels.exists():
        raise RunError(f"{run.labels.path} is damaged. Make it a JSON list of texts, or delete it.")
    return labels or []


def label(
    run: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run, or a sweep for all its runs.", autocompletion=options.complete_run),
    ],
    texts: Annotated[list[str] | None, typer.Argument(metavar="TEXT...", show_default=False)] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take these labels off.")] = False,
    as_json: options.Json = False,
) -> None:
    """Label a run, and print its labels. `status --label TEXT` finds it again.

    \b
    Examples:
      rlaunch label pong-a3c baseline "figure 2"
      rlaunch label pong-a3c --remove baseline
    """
    found, texts = subject.find(run), texts or []
    if not remove and not all(text.strip() and text.isprintable() for text in texts):
        raise UserError("A label is one line of text, and cannot be empty.")
    before = {each: _labels_of(each) for each in found.runs()}
    known = {text for labels in before.values() for text in labels}
    if remove and not texts:
        raise UserError(f"Name the labels to remove. {run} has: {', '.join(sorted(known)) or 'none'}.")
    if remove and (missing := [text for text in texts if text not in known]):
        raise UserError(f"{run} has no label '{missing[0]}'. {suggest(missing[0], known) if known else ''}".strip())
    after = {}
    for each, labels in before.items():
        after[each.name] = [it for it in labels if it not in texts] if remove else [*dict.fromkeys(labels + texts)]
        if after[each.name] != labels:
            each.labels.write(after[each.name])
    if as_json:
        output.print_json(after)
    else:
        for name, labels in after.items():
            print(f"{name}: {', '.join(labels) or '(no labels)'}")
