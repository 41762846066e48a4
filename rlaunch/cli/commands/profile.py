"""`rlaunch profile`."""

from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import options, output, subject


def profile(
    run: Annotated[str, typer.Argument(metavar="RUN", autocompletion=options.complete_run)],
    process: Annotated[str, typer.Argument(metavar="PROCESS")],
    seconds: Annotated[int, typer.Option("--seconds", "--duration", "-d", min=1, help="How long to sample.")] = 10,
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Default: in the run's directory.")] = None,
    torch: Annotated[bool, typer.Option("--torch", help="Trace the learner's updates, CUDA included.")] = False,
) -> None:
    """Write a flame graph of a live process.

    \b
    Examples:
      rlaunch profile pong-a3c worker-0 --seconds 20
      rlaunch profile pong-r2d2 learner --torch
    """
    from rlaunch.doctor.flame import record_flame_graph, record_torch_trace

    chosen, record = subject.live_run(run), record_torch_trace if torch else record_flame_graph
    subject.check_process(subject.Subject.of(chosen), process)
    with output.console(stderr=True).status(f"Sampling for {seconds} s"):
        written = record(chosen, process, seconds, options.absolute(path))
    print(written)
