"""`rlaunch restart`, `stop` and `scale`."""

import time
from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import foreground
from rlaunch.common.errors import RunError, UserError, some
from rlaunch.keeper.supervisor import is_pending
from rlaunch.launch import processes
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import ProcessStatus, RunStatus, read_status

Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="PROCESS...", help="Such as learner or actor-2. A name like actor means all its replicas."),
]
_UNSETTLED = ("waiting", "starting", "restarting")


def _chosen(run: str | None, names: list[str] | None, command: str, otherwise: str = "") -> tuple[RunDir, list[str]]:
    if not run or not names:
        raise UserError(f"Name a run and its processes: rlaunch {command} RUN PROCESS. {otherwise}".strip())
    found = subject.live_run(run)
    return found, processes.choose(found, names)


def _await(run: RunDir, names: list[str]) -> list[ProcessStatus]:
    """Until each has stopped, or is ready or has failed again."""
    with foreground.showing_waits([run], "Ctrl-C stops waiting."):
        while True:
            is_asked, status = any(is_pending(run, name) for name in names), read_status(run)
            chosen = [process for process in status.processes if process.name in names]
            states = {process.state for process in chosen}  # the others may be waiting for one that has failed
            if status.has_ended or (not is_asked and ("failed" in states or states.isdisjoint(_UNSETTLED))):
                break
            time.sleep(0.1)
    if status.has_ended:
        foreground.finish(status, False)
        raise typer.Exit
    for process in chosen:
        print(f"{process.name} {process.cause}" if process.state == "failed" else f"{process.name} is {process.state}")
    _refuse_kills(status, names)
    return chosen


def _refuse_kills(status: RunStatus, names: list[str]) -> None:
    if killed := [name for name in status.killed if name in names]:
        raise RunError(f"rlaunch had to kill {some(killed)}. For more time to save, raise supervision.stop_timeout.")


def restart(run: options.Run = None, names: Names = None) -> None:
    """Stop some processes of a run and start them with today's code. It also starts one that is stopped.

    The others go on. If the new code fails, the process waits for another restart, and this exits with 1.

    \b
    Example:
      rlaunch restart my-run actor
    """
    found, names = _chosen(run, names, "restart")
    processes.restart(found, names)
    if failed := next((process for process in _await(found, names) if process.state == "failed"), None):
        again = f"rlaunch restart {found.name} {failed.name}"
        raise RunError(f"{failed.name} failed, and the others go on. Mend it, then: {again}\n{failed.error or ''}")


def stop(run: options.Run = None, names: Names = None) -> None:
    """Stop some processes of a run, and let them save. The others go on, and `restart` starts them again.

    \b
    Example:
      rlaunch stop my-run actor-2
    """
    found, names = _chosen(run, names, "stop", "`rlaunch down` stops a whole run.")
    processes.stop(found, names)
    _await(found, names)


def scale(run: options.Run = None, workers: options.Workers = None) -> None:
    """Add or remove workers in a live run.

    \b
    Example:
      rlaunch scale pong-a3c --workers 4
    """
    if workers is None:
        raise UserError("Say how many workers to have: --workers N.")
    chosen = subject.live_run(run)
    for notice in processes.scale(chosen, workers).notices:
        output.note(notice)
    while not (status := read_status(chosen)).has_ended:
        if all(process.optional or process.state not in _UNSETTLED for process in status.processes):
            break
        time.sleep(0.1)
    foreground.finish(status, False, f"workers: {workers}")
