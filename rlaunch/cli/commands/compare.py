"""`rlaunch compare`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir

if TYPE_CHECKING:
    from rlaunch.results.plots import PlotOptions

Threshold = Annotated[float | None, typer.Option(help="The return that runs race to. Default: near the best.")]


def _plot_flag(*names: str, **more: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Plot", show_default=False, **more)


@dataclass(frozen=True)
class PlotFlags:
    plot: Annotated[Path | None, _plot_flag(metavar="FILE", help="Also draw the curves to a PDF, PNG or SVG.")] = None
    smooth: Annotated[str | None, _plot_flag(metavar="STEPS", help="The window. Default: 5% of the steps.")] = None
    band: Annotated[str, _plot_flag(metavar="KIND", help="se (the default), ci, std, range or none.")] = "se"
    size: Annotated[str | None, _plot_flag(metavar="5.5x3", help="Width and height in inches.")] = None
    columns: Annotated[int | None, _plot_flag(min=1, metavar="N", help="Panels in a row. Each task has one.")] = None
    title: Annotated[str | None, _plot_flag(help="The figure's title.")] = None
    xlabel: Annotated[str | None, _plot_flag(help="The label of the steps.")] = None
    ylabel: Annotated[str | None, _plot_flag(help="The label of the metric.")] = None
    no_caption: Annotated[bool, _plot_flag("--no-caption", help="Leave out the line on smoothing and bands.")] = False

    def checked(self) -> "PlotOptions":
        from rlaunch.results import export, plots

        if self.plot is None and self != PlotFlags():
            raise UserError("Flags that shape the plot need one to draw. Add --plot FILE.pdf.")
        if self.plot:
            export.check_picture_name(self.plot)
        smooth = None if self.smooth is None else plots.parse_steps(self.smooth)
        size = None if self.size is None else plots.parse_size(self.size)
        return plots.PlotOptions(
            smooth, self.band.lower(), size, self.columns, self.title, self.xlabel, self.ylabel, not self.no_caption
        )


def _chosen(names: list[str] | None) -> list[RunDir]:
    from rlaunch.queue.sweep import runs_named

    runs: list[RunDir] = [] if names else home.all_runs()
    for name in names or []:
        try:
            runs.append(home.find_run(name, even_broken=True))
        except home.NoSuchRunError:
            runs += runs_named(name)
    if not runs:
        raise UserError("There are no runs to compare yet. Start one with `rlaunch up PROFILE`.")
    return list({run.path.resolve(): run for run in runs}.values())


def compare(
    plot_flags: PlotFlags,
    runs: options.Runs = None,
    threshold: Threshold = None,
    metric: Annotated[str, typer.Option(help="What to compare, such as rooms or losses/value_loss.")] = "return",
    iqm: Annotated[bool, typer.Option("--iqm", help="Add the interquartile mean, as several tasks do.")] = False,
    task: Annotated[str | None, typer.Option(metavar="KEY", help="What names a run's task, such as vars.game.")] = None,
    ranges: Annotated[
        list[str] | None, typer.Option("--range", metavar="TASK=LOW,HIGH", help="Its scores 0 and 1. Repeatable.")
    ] = None,
    legend: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Rename the settings, in order. Repeatable.")
    ] = None,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_latex: Annotated[bool, typer.Option("--latex", help="Print the tables as LaTeX, for booktabs.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a CSV line for each run.")] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Then serve them in TensorBoard.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare runs or sweeps, with a row for each setting. With no name, all runs.

    \b
    Examples:
      rlaunch compare pong-a3c pong-feudal --threshold 18 --plot pong.png
      rlaunch compare ppo-sweep --iqm --latex --plot ppo.pdf --size 5.5x3
      rlaunch compare ppo-sweep --metric losses/value_loss
      rlaunch compare cartpole-a3c-sweep --csv > results.csv
    """
    from rlaunch.cli.views import comparison as view
    from rlaunch.results import aggregates, comparison, export, plots, tables

    if as_csv + as_json + as_markdown + as_latex > 1:
        raise UserError("Choose one of --csv, --json, --markdown and --latex.")
    if tensorboard:
        export.require_package("tensorboard", "--tensorboard")
    plot_options, given, chosen = plot_flags.checked(), aggregates.parse_ranges(ranges or []), _chosen(runs)
    compared = comparison.compare(chosen, threshold, metric, task_key=task, ranges=given, legend=legend or [])
    if plot_flags.plot:
        plots.write_plot(compared, plot_flags.plot.expanduser(), plot_options)
    if as_csv:
        export.write_csv(compared, sys.stdout)
        view.print_notes(compared)
    elif as_markdown or as_latex:
        view.show_as(tables.markdown if as_markdown else tables.latex, compared, iqm or bool(given))
    else:
        view.show(compared, as_json, iqm or bool(given))
    if tensorboard:
        sys.stdout.flush()
        export.serve_tensorboard([run for run in chosen if run.name not in compared.skipped], output.note)
