"""`rlaunch compare` and `rlaunch curves`."""

import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.config.stored import stored_profile
from rlaunch.curves.follower import read_again
from rlaunch.curves.reading import RETURN, Curves, missing_return, missing_return_text
from rlaunch.curves.settings import ScriptMetricsSettings, stored_settings
from rlaunch.machine.ports import Ports
from rlaunch.queue.sweep import goal_of, runs_named, sweep_of
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import is_live

if TYPE_CHECKING:
    from rlaunch.results.plots import PlotOptions

_THRESHOLD = (
    "The value that runs race to. Default: target_return, or 90% of the way from the worst start to the best end."
)
Threshold = Annotated[float | None, typer.Option(help=_THRESHOLD)]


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
        from rlaunch.results import plots  # numpy

        if self.plot is None and self != PlotFlags():
            raise UserError("Flags that shape the plot need one to draw. Add --plot FILE.pdf.")
        if self.plot:
            plots.check_picture_name(self.plot)
        smooth = None if self.smooth is None else plots.parse_steps(self.smooth)
        size = None if self.size is None else plots.parse_size(self.size)
        return plots.PlotOptions(
            smooth, self.band.lower(), size, self.columns, self.title, self.xlabel, self.ylabel, not self.no_caption
        )


def _chosen(names: list[str] | None) -> list[RunDir]:
    runs: list[RunDir] = [] if names else home.all_runs()
    for name in names or []:
        try:
            runs.append(home.find_run(name, even_broken=True))
        except home.NoSuchRunError:
            runs += runs_named(name)
    if not runs:
        raise UserError("There are no runs to compare yet. Start one with `rlaunch up PROFILE`.")
    return list({run.path.resolve(): run for run in runs}.values())


def _goal(runs: Sequence[RunDir]) -> tuple[str, bool]:
    """What their sweeps were judged by, and whether lower is better, if those agree."""
    goals = {goal_of(name) if name else None for name in set(map(sweep_of, runs))}
    return (len(goals) == 1 and goals.pop()) or (RETURN, False)


def _serve_tensorboard(runs: Sequence[RunDir]) -> None:
    """In this process, until it is interrupted, so that nothing can be left behind."""
    from tensorboard.program import TensorBoard

    # TensorBoard's list of folders has no way to quote a ',' or ':', so it gets links with safe names.
    with tempfile.TemporaryDirectory(prefix="rlaunch-compare-") as folder, Ports({}) as ports:
        entries: list[str] = []
        for index, run in enumerate(runs):
            for part in filter(Path.is_dir, (run.output,) if run.output == run.path else (run.events, run.output)):
                (link := Path(folder, f"{index}-{len(entries)}")).symlink_to(part)
                entries.append(f"{home.tidy_name(run.name)}:{link}")
        board = TensorBoard()
        port = ports.choose(["tb"])["tb"]
        board.configure(logdir_spec=",".join(entries), host="127.0.0.1", port=port, load_fast="false")
        for number in (signal.SIGINT, signal.SIGTERM):  # a background job starts with SIGINT ignored
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            output.note(f"TensorBoard: {board.launch()}  (Ctrl-C ends it)")
            while True:
                time.sleep(0.5)


def compare(
    plot_flags: PlotFlags,
    runs: options.Runs = None,
    threshold: Threshold = None,
    metric: Annotated[
        str | None,
        typer.Option(help="What to compare, such as losses/value_loss. Default: the sweep's, or the return."),
    ] = None,
    minimize: Annotated[
        bool | None, typer.Option("--minimize/--maximize", help="Which is best. Default: as the sweep was started.")
    ] = None,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Count live, stopped, failed and short runs, at their last value.")
    ] = False,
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
      rlaunch compare pong-a3c pong-feudal --threshold 5 --plot pong.png
      rlaunch compare ppo-sweep --iqm --latex --plot ppo.pdf --size 5.5x3
      rlaunch compare ppo-sweep --metric losses/value_loss
      rlaunch compare cartpole-a3c-sweep --csv > results.csv
    """
    from rlaunch.cli.views import comparison as view
    from rlaunch.results import aggregates, comparison, plots, tables

    if as_csv + as_json + as_markdown + as_latex > 1:
        raise UserError("Choose one of --csv, --json, --markdown and --latex.")
    if tensorboard:
        plots.require_package("tensorboard", "--tensorboard")
    plot_options, given, chosen = plot_flags.checked(), aggregates.parse_ranges(ranges or []), _chosen(runs)
    goal, is_lowest_best = _goal(chosen)
    metric = metric or goal
    minimize = True if minimize is None and is_lowest_best and metric == goal else minimize
    compared = comparison.compare(
        chosen,
        threshold,
        metric,
        task_key=task,
        ranges=given,
        legend=legend or [],
        minimize=minimize,
        unfinished=unfinished,
    )
    if plot_flags.plot:
        plots.write_plot(compared, plot_flags.plot.expanduser(), plot_options)
    if as_csv:
        tables.write_csv(compared, sys.stdout)
        view.print_notes(compared)
    elif as_markdown or as_latex:
        view.show_as(tables.markdown if as_markdown else tables.latex, compared, iqm or bool(given))
    else:
        view.show(compared, as_json, iqm or bool(given))
    if tensorboard:
        sys.stdout.flush()
        _serve_tensorboard([run for run in chosen if run.name not in compared.skipped])


def _choose(run: RunDir, changes: dict[str, Any]) -> None:
    """A choice that finds no return, or loses the one that there was, is taken back."""
    if run.manifest().built_in:
        raise UserError(f"{run.name} is a built-in agent, which reports its own return. Use `compare --metric NAME`.")
    profile, before = run.profile.require(), msgspec.to_builtins(stored_settings(run))
    others = (
        {"tag": None, "file": None}
        if "pattern" in changes
        else {"pattern": None}
        if changes.keys() & {"tag", "file"}
        else {}
    )
    try:
        settings = msgspec.convert(before | others | changes, ScriptMetricsSettings)
    except msgspec.ValidationError as error:
        raise UserError(f"Give each flag a value that is not empty: {error}.") from None
    if problem := settings.problem():
        raise UserError(f"--{problem[0]} {problem[1]}")
    if (live := is_live(run)) and settings.pattern != before["pattern"]:
        raise UserError(
            f"{run.name} is live, and its pattern can change only once it has ended: rlaunch wait {run.name}"
        )
    must_find = bool(changes.keys() & {"tag", "pattern"}) or not missing_return(Curves(run), stored_settings(run))
    run.profile.write(profile | {"metrics": msgspec.to_builtins(settings)})
    if not live:  # or else its keeper reads them
        read_again(run)
        if (missing := missing_return(Curves(run), settings)) and must_find:
            run.profile.write(profile)
            read_again(run)
            raise UserError(f"{run.name} is as it was, since {missing[0].rstrip('.')}")


def _described(run: RunDir) -> dict[str, Any]:
    logged, profile = Curves(run), stored_profile(run)
    missing = None if profile.built_in else missing_return_text(logged, profile.metrics, run.name)
    latest = logged.latest()
    described = [
        {
            "name": name,
            "values": sum(series.count for series in own),
            "step": max(part.last_step for part in logged.arrangement(name).curve),
            "latest": latest.get(name),
            "files": list(dict.fromkeys(series.file for series in own if series.file)),
        }
        for name, own in sorted(logged.series.items())
        if name in logged.names()
    ]
    return {
        "name": run.name,
        "return_tag": None if missing else logged.index.return_tag,
        "window": logged.window(),
        "problem": missing,
        "curves": described,
    }


def curves(
    runs: options.Runs = None,
    tag: Annotated[str | None, typer.Option("--tag", "--metric", metavar="NAME", help="Make this the return.")] = None,
    file: Annotated[str | None, typer.Option(metavar="PATH", help="Read the return from this log, or glob.")] = None,
    step: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that counts steps.")] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Read the return from printed lines, by `step` and `value`.")
    ] = None,
    window: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10_000, help="Show the mean of the last N values.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List what runs or sweeps have logged, or choose their return, also after they have ended.

    \b
    Examples:
      rlaunch curves ppo
      rlaunch curves ppo-sweep --tag eval/score
      rlaunch curves ppo --file logs/train.log --step frames
      rlaunch curves ppo --pattern 'step=(?P<step>\\d+) return=(?P<value>\\S+)'
    """
    chosen = _chosen(runs) if runs else [home.choose_run(None, is_live)]
    if file and len(chosen) == 1 and Path(file).expanduser().is_file():
        file = str(Path(file).expanduser().absolute())
    given = {"tag": tag, "file": file, "step": step, "pattern": pattern, "window": window}
    changes = {key: value for key, value in given.items() if value is not None}
    described, errors = [], []
    for run in chosen:
        try:
            if changes:
                _choose(run, changes)
            described.append(_described(run))
        except (UserError, OSError) as error:
            errors.append(str(error))
    if as_json:
        output.print_json(described)
    else:
        from rlaunch.cli.views import comparison as view  # numpy

        for one in described:
            view.show_curves(one, in_full=len(chosen) == 1 or (one is described[0] and not changes))
    if errors:
        raise UserError("\n".join(errors[:10]))
