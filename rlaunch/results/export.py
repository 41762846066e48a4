"""A comparison as CSV, as a picture, or in TensorBoard."""

import csv
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from msgspec.structs import asdict

from rlaunch.common.errors import UserError
from rlaunch.machine.ports import Ports
from rlaunch.results.comparison import Comparison
from rlaunch.runs.home import tidy_name
from rlaunch.runs.rundir import RunDir

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    return f"'{value}"


def write_csv(comparison: Comparison, stream: TextIO) -> None:
    rows: list[dict[str, Any]] = [asdict(run) | {"threshold": comparison.threshold} for run in comparison.runs]
    names = dict.fromkeys(name for run in comparison.runs for name in run.metrics)
    for row in rows:
        row |= {f"settings.{key}": value for key, value in row.pop("settings").items()}
        measured = row.pop("metrics")
        row |= {f"metrics.{name}": measured.get(name) for name in names}
    csv.writer(stream, lineterminator="\n").writerows([rows[0], *(map(_cell, row.values()) for row in rows)])


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise UserError(f"--plot: end the file's name in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not path.expanduser().parent.is_dir():
        raise UserError(f"--plot: there is no folder {path.parent}. Make it, or choose another.")


def write_plot(comparison: Comparison, path: Path) -> None:
    check_picture_name(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    band = " (band: 95% interval over seeds)" if any(len(group.runs) > 1 for group in comparison.groups) else ""
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
        axes = figure.add_subplot(xlabel="steps", ylabel=f"mean {comparison.metric.replace('_', ' ')}{band}")
        drawn, lines = [group for group in comparison.groups if group.curve], []
        for group in drawn:
            steps, means, _ = zip(*group.curve, strict=True)
            lines += axes.plot(steps, means)
        axes.set_ylim(axes.get_ylim())  # the band of two or three seeds would flatten the curves
        for group, line in zip(drawn, lines, strict=True):
            steps, low, high = zip(*((step, mean - half, mean + half) for step, mean, half in group.curve), strict=True)
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(lines, [group.label for group in drawn])
        figure.savefig(path)


def serve_tensorboard(runs: Sequence[RunDir], announce: Callable[[str], object]) -> None:
    """In this process, until it is interrupted, so that nothing can be left behind."""
    from tensorboard.program import TensorBoard

    # TensorBoard's list of folders has no way to quote a ',' or ':', so it gets links with safe names.
    with tempfile.TemporaryDirectory(prefix="rlaunch-compare-") as folder, Ports({}) as ports:
        entries = []
        for index, run in enumerate(runs):
            (link := Path(folder, str(index))).symlink_to(run.events if run.events.exists() else run.path)
            entries.append(f"{tidy_name(run.path.name)}:{link}")
        board = TensorBoard()
        port = ports.choose(["tb"])["tb"]
        board.configure(logdir_spec=",".join(entries), host="127.0.0.1", port=port, load_fast="false")
        for number in (signal.SIGINT, signal.SIGTERM):  # a background job starts with SIGINT ignored
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            announce(f"TensorBoard: {board.launch()}  (Ctrl-C ends it)")
            while True:
                time.sleep(0.5)
