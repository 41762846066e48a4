"""A comparison as CSV, or in TensorBoard."""

import csv
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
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
    """Columns that later releases added come last, so that the first ones keep their places."""
    names = dict.fromkeys(name for run in comparison.runs for name in run.metrics)
    rows = []
    for run in comparison.runs:
        row = asdict(run)
        settings, measured = row.pop("settings"), row.pop("metrics")
        added = {name: row.pop(name) for name in ("task", "final_value", "window", "non_finite_return")}
        row |= {f"settings.{key}": value for key, value in settings.items()}
        rows.append(row | {f"metrics.{name}": measured.get(name) for name in names} | added)
    csv.writer(stream, lineterminator="\n").writerows([rows[0], *(map(_cell, row.values()) for row in rows)])


def require_package(package: str, flag: str) -> None:
    """A light install has neither matplotlib nor TensorBoard."""
    if find_spec(package) is None:
        raise UserError(f"{flag} needs {package}. Install it: {shlex.quote(sys.executable)} -m pip install {package}")


def check_picture_name(path: Path) -> None:
    require_package("matplotlib", "--plot")
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise UserError(f"--plot: end the file's name in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not path.expanduser().parent.is_dir():
        raise UserError(f"--plot: there is no folder {path.parent}. Make it, or choose another.")


def serve_tensorboard(runs: Sequence[RunDir], announce: Callable[[str], object]) -> None:
    """In this process, until it is interrupted, so that nothing can be left behind."""
    from tensorboard.program import TensorBoard

    # TensorBoard's list of folders has no way to quote a ',' or ':', so it gets links with safe names.
    with tempfile.TemporaryDirectory(prefix="rlaunch-compare-") as folder, Ports({}) as ports:
        entries = []
        for index, run in enumerate(runs):
            (link := Path(folder, str(index))).symlink_to(run.events if run.manifest().built_in else run.path)
            entries.append(f"{tidy_name(run.name)}:{link}")
        board = TensorBoard()
        port = ports.choose(["tb"])["tb"]
        board.configure(logdir_spec=",".join(entries), host="127.0.0.1", port=port, load_fast="false")
        for number in (signal.SIGINT, signal.SIGTERM):  # a background job starts with SIGINT ignored
            signal.signal(number, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            announce(f"TensorBoard: {board.launch()}  (Ctrl-C ends it)")
            while True:
                time.sleep(0.5)
