"""`rlaunch queue`."""

from typing import TYPE_CHECKING, Annotated

import typer

from rlaunch.cli import options, output

if TYPE_CHECKING:
    from rlaunch.queue.report import QueueStatus

SHOWN = 40


def _show(status: "QueueStatus") -> None:
    from rlaunch.queue.needs import size_text

    console = output.console()
    console.print(
        f"{status.host}: {status.free_cores} of {status.cores} cores and {size_text(status.free_memory)} of memory "
        f"are free, with {len(status.live)} live run(s)."
    )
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
    if not status.running:
        output.note("The queue is not running, as after a reboot. Continue it: rlaunch queue --continue")


def queue(
    go_on: Annotated[bool, typer.Option("--continue", help="Start the queue again, as after a reboot.")] = False,
    cores: Annotated[
        int | None, typer.Option(min=0, max=65536, help="From now on, fill this many cores. 0 means all.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what waits on this machine, in order, and for what.

    \b
    Examples:
      rlaunch queue
      rlaunch queue --continue
    """
    from rlaunch.queue.report import read_queue_status
    from rlaunch.queue.store import QueueDir, Settings

    if go_on or cores is not None:
        with (folder := QueueDir()).locked():
            if cores is not None:
                folder.settings.write(Settings(cores=cores or None))
            if go_on:
                folder.ensure_runner()
    status = read_queue_status()
    if as_json:
        output.print_json(status)
    else:
        _show(status)
