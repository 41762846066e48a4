"""`rlaunch down`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import RunError, UserError
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_elsewhere, is_live, read_status

if TYPE_CHECKING:
    from rlaunch.queue.sweep import SweepDir

REASON = "`rlaunch down` was run"


def _needs_stopping(run: RunDir) -> bool:
    """--all leaves the runs of other machines alone. One that has vanished may have left processes."""
    try:
        return not is_elsewhere(run) and not run.is_copy() and (is_live(run) or not run.outcome.read())
    except (UserError, OSError) as error:
        output.note(f"{run.name} is damaged: {error}")
        return is_live(run)


def _stop(run: RunDir) -> None:
    from rlaunch.cli.views import status as status_view
    from rlaunch.launch.shutdown import stop_run

    stop_run(run, REASON)
    status = read_status(run)
    output.console().print(status_view.headline(status), status_view.progress_line(status), sep="\n", soft_wrap=True)


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        problems.append(str(error))


def _stop_all() -> None:
    """First whatever could start more runs, since each run that stops makes room for another."""
    from rlaunch.cli.views.sweep import say_stopped, stop
    from rlaunch.queue import census, sweep, sweep_control
    from rlaunch.queue.store import QueueDir

    problems, withdrawn = list[str](), []
    for folder in sweep.live_sweeps():
        with _noting(problems):
            if folder.is_on_hosts:
                stop(folder)
            elif not sweep_control.is_elsewhere(folder):
                withdrawn.append((folder, sweep_control.withdraw(folder)))
    for run in list(census.waiting_runs(QueueDir())):
        with _noting(problems):
            _stop(run)
    targets = list(filter(_needs_stopping, home.all_runs()))
    for run in targets:
        with suppress(UserError, OSError):  # all begin to save at once, and the loop below reports any trouble
            if read_status(run).state in ("running", "stalled"):
                run.end("stopped", REASON)
    for run in targets:
        with _noting(problems):
            _stop(run)
    for folder, attempt in withdrawn:
        with _noting(problems):
            sweep_control.announce_end(folder, attempt)
            say_stopped(folder)
    if problems:
        raise RunError("\n".join(problems))


def _only_sweep() -> "SweepDir | None":
    """The one sweep that is going, if nothing else is."""
    from rlaunch.queue import sweep

    going = sweep.live_sweeps()
    if not going:
        return None
    others = [run.name for run in home.unended_runs() if is_live(run) and not sweep.going_sweep_of(run)]
    if len(going) + len(others) > 1:
        raise UserError(f"Several fit. Name one, or give --all: {', '.join([*(f.name for f in going), *others])}.")
    return going[0]


def down(
    run: options.Run = None,
    every: Annotated[bool, typer.Option("--all", help="Stop every live run and sweep, and empty the queue.")] = False,
) -> None:
    """Checkpoint, stop, and leave no process. Takes a run or a sweep, and cancels a queued run.

    \b
    Example:
      rlaunch down pong-feudal
    """
    from rlaunch.queue import sweep

    if every and run:
        raise UserError("Name a run or give --all, not both.")
    if every:
        _stop_all()
    elif folder := sweep.named(run) if run else _only_sweep():
        from rlaunch.cli.views import sweep as sweep_view

        sweep_view.stop(folder)
    else:
        _stop(chosen := home.choose_run(run, prefer=is_live))
        if folder := sweep.going_sweep_of(chosen):
            output.note(f"Its sweep goes on with the other runs. To stop that too: rlaunch down {folder.name}")
