"""`rlaunch compare`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.runs import home

Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


def compare(
    runs: options.Runs = None,
    threshold: Threshold = None,
    metric: Annotated[str, typer.Option(help="What the curves and the threshold measure, such as rooms.")] = "return",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV line for each run.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Also draw the curves to a file.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Then serve them in TensorBoard.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare runs or sweeps, with seeds grouped. With no name, all runs.

    \b
    Examples:
      rlaunch compare pong-a3c pong-feudal --threshold 18 --plot pong.png
      rlaunch compare doom-icm doom-a3c --metric rooms
      rlaunch compare cartpole-a3c-sweep --csv > results.csv
    """
    from rlaunch.cli.views import comparison as comparison_view
    from rlaunch.queue.sweep import runs_named
    from rlaunch.results import comparison, export

    if as_csv and as_json:
        raise UserError("Choose one of --csv and --json.")
    chosen = (
        list({run.path: run for name in runs or [] for run in runs_named(name)}.values()) if runs else home.all_runs()
    )
    if not chosen:
        raise UserError("There are no runs to compare yet. Start one with `rlaunch up PROFILE`.")
    compared = comparison.compare(chosen, threshold, metric)
    if plot:
        export.write_plot(compared, plot.expanduser())
    if as_csv:
        export.write_csv(compared, sys.stdout)
    else:
        comparison_view.show(compared, as_json)
    if tensorboard:
        sys.stdout.flush()
        export.serve_tensorboard(chosen, output.note)
