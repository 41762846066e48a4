"""`rlaunch queue`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.queue import control
from rlaunch.queue.room import size_text

SHOWN = 40


def _show(status: control.QueueStatus) -> None:
    console = output.console()
    console.print(
        f"{status.host}: {status.free_cores} of {status.cores} cores and {size_text(status.free_memory)} of memory "
        f"are free, with {len(status.live)} live run(s)."
    )
    if status.paused:
        output.note("The queue is paused. Continue it: rlaunch queue --continue")
    if not status.waiting:
        console.print("Nothing waits.")
        return
    table = output.table("", "name", "cores", "memory", "GPUs", "waits for", numeric=("", "cores", "memory", "GPUs"))
    for place, one in enumerate(status.waiting[:SHOWN], 1):
        name = one.name + f" ({one.runs_left:,} left)" * (one.kind == "sweep")
        needs = (str(one.cores), size_text(one.memory), f"{one.gpus:.2g}") if one.cores else ("-", "-", "-")
        table.add_row(str(place), name, *needs, one.waits_for or "nothing")
    console.print(table)
    if len(status.waiting) > SHOWN:
        console.print(f"{len(status.waiting) - SHOWN:,} more wait. --json lists them all.")
    if not (status.running or status.paused):
        output.note("The queue is not running, as after a reboot. Continue it: rlaunch queue --continue")


def queue(
    first: Annotated[
        str | None,
        typer.Option(metavar="RUN", autocompletion=options.complete_run, help="Move this run or sweep to the front."),
    ] = None,
    pause: Annotated[
        bool, typer.Option("--pause", help="Start nothing more until --continue. Live runs go on.")
    ] = False,
    go_on: Annotated[bool, typer.Option("--continue", help="Go on after --pause, or after a reboot.")] = False,
    cores: Annotated[
        int | None, typer.Option(min=0, max=65536, help="From now on, fill this many cores. 0 means all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what waits on this machine, in order, and for what.

    \b
    Examples:
      rlaunch queue
      rlaunch queue --first pong-a3c
      rlaunch queue --continue
    """
    if pause and go_on:
        raise UserError("Give --pause or --continue, not both.")
    if first is not None:
        control.move_first(first)
    if pause or go_on or cores is not None:
        control.change_settings(cores, pause if pause or go_on else None)
    status = control.read_queue_status()
    if as_json:
        output.print_json(status)
    else:
        _show(status)
