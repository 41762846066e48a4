"""`rlaunch down`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.views import foreground
from rlaunch.cli.views import status as status_view
from rlaunch.cli.views import sweep as sweep_view
from rlaunch.common.errors import RunError, UserError, some
from rlaunch.launch.shutdown import ask_to_stop, stop_run
from rlaunch.queue import sweep
from rlaunch.queue.control import withdraw_all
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


@contextmanager
def _watching(runs: list[RunDir], kill_after: float | None) -> Iterator[None]:
    """Show what these live runs wait for, and fail afterwards if any process had to be killed."""
    try:
        with foreground.showing_waits(runs, "`rlaunch down --force` does not wait." * (kill_after is None)):
            yield
    except KeyboardInterrupt:
        output.fail("The stop goes on in the background. `rlaunch down --force` kills what is left.", 130)
    cut_short = []
    for run in runs:
        with suppress(UserError, OSError):
            cut_short += [run.name] if read_status(run).killed else []
    if cut_short:
        raise RunError(f"Processes of {some(cut_short)} were killed, so their latest work may not be saved.")


def _say_stopped(run: RunDir) -> None:
    status = read_status(run)
    output.console().print(status_view.headline(status), status_view.progress_line(status), sep="\n", soft_wrap=True)


def _stop_all(kill_after: float | None) -> None:
    withdrawn = withdraw_all(REASON)  # first, since each run that stops makes room for another
    if withdrawn.cancelled:
        print(f"Cancelled {len(withdrawn.cancelled)} queued run(s): {some([it.name for it in withdrawn.cancelled])}")
    targets, problems = list(filter(_needs_stopping, home.all_runs())), []
    with _watching(targets, kill_after):
        for run in targets:
            with suppress(UserError, OSError):  # all begin to save at once, and the loop below reports any trouble
                ask_to_stop(run, REASON, kill_after=kill_after)
        for run in targets:
            try:
                stop_run(run, REASON, kill_after=kill_after)
                _say_stopped(run)
            except (UserError, OSError) as error:
                problems.append(str(error))
        if problems := problems + withdrawn.finish(print):
            raise RunError("\n".join(problems))


def _only_sweep() -> sweep.SweepDir | None:
    """The one sweep that is going, if nothing else is."""
    going = sweep.live_sweeps()
    if not going:
        return None
    others = [run.name for run in home.unended_runs() if is_live(run) and not sweep.going_sweep_of(run)]
    if len(going) + len(others) > 1:
        raise UserError(f"Several fit. Name one, or give --all: {some([*(f.name for f in going), *others])}.")
    return going[0]


def _stop_sweep(folder: sweep.SweepDir, kill_after: float | None) -> None:
    runs = [run for run in home.unended_runs() if (its := sweep.going_sweep_of(run)) and its.name == folder.name]
    with _watching(runs, kill_after):
        sweep_view.stop(folder, kill_after)


def down(
    run: options.Run = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every live run and sweep, and empty the queue.")] = False,
    timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Wait exactly this long for saves, then kill what is left."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Kill at once, with no time to save.")] = False,
) -> None:
    """Let a run save, stop it, and leave no process. Takes a run or a sweep, and cancels a queued run.

    It waits for a save that is going on, and exits with 1 if it had to kill anything.

    \b
    Examples:
      rlaunch down pong-feudal
      rlaunch down --all --timeout 60
    """
    if every and run:
        raise UserError("Name a run or give --all, not both.")
    if timeout is not None and (force or not math.isfinite(timeout)):
        raise UserError("Give --timeout a number of seconds, or give --force, but not both.")
    kill_after = 0 if force else timeout
    if every:
        _stop_all(kill_after)
    elif folder := sweep.named(run) if run else _only_sweep():
        _stop_sweep(folder, kill_after)
    else:
        chosen = home.choose_run(run, prefer=is_live)
        with _watching([chosen] if chosen.unended_mark.exists() else [], kill_after):
            stop_run(chosen, REASON, kill_after=kill_after)
            _say_stopped(chosen)
            if folder := sweep.going_sweep_of(chosen):
                output.note(f"Its sweep goes on with the other runs. To stop that too: rlaunch down {folder.name}")
