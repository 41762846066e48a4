"""The user's runs: where they are recorded, and how a name finds one."""

import itertools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rlaunch.common.errors import UserError, suggest
from rlaunch.runs.rundir import RunDir

MAX_NAME_LENGTH = 80
_NAME = re.compile(r"\w[\w-]*")


class NoSuchRunError(UserError):
    pass


def home() -> Path:
    if chosen := os.environ.get("RLAUNCH_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/rlaunch"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rlaunch"


def _index() -> Path:
    """Holds each run's directory, or a link to it."""
    return home() / "runs"


def tidy_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[: MAX_NAME_LENGTH - 20] or "run"


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > MAX_NAME_LENGTH or len(os.fsencode(name)) > 200:
        raise UserError(
            f"'{name}' cannot name a run. Use up to {MAX_NAME_LENGTH} letters, digits, '-' and '_', "
            f"such as '{tidy_name(name)}'."
        )


def _free_paths(name: str, log_dir: Path | None, numbered: bool) -> Iterator[Path]:
    later = (f"{name}-{number}" for number in itertools.count(2)) if numbered else ()
    for candidate in itertools.chain([name], later):
        path = (log_dir or _index()) / candidate
        if not os.path.lexists(path) and not os.path.lexists(_index() / candidate):
            yield path
    raise UserError(
        f"The name '{name}' is taken. Choose another --name, continue that run with "
        f"`rlaunch resume {name}`, or remove it with `rlaunch clean {name}`."
    )


def next_run(name: str, log_dir: Path | None, numbered: bool) -> RunDir:
    """The directory that `claim_run` would make now."""
    return RunDir(next(_free_paths(name, log_dir, numbered)))


def claim_run(name: str, log_dir: Path | None, numbered: bool) -> RunDir:
    """A new, empty run directory. mkdir and symlink are atomic, so two callers never get the same."""
    for folder in (_index(), log_dir or _index()):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot keep runs in {folder}: {error.strerror}. Choose another --log-dir or RLAUNCH_HOME."
            ) from None
    paths = _free_paths(name, log_dir, numbered)
    while True:
        path = next(paths)
        try:
            path.mkdir()
        except FileExistsError:
            continue
        try:
            if not path.parent.samefile(_index()):
                (_index() / path.name).symlink_to(path)
        except FileExistsError:
            path.rmdir()
        else:
            return RunDir(path)


def delete_run(run: RunDir) -> None:
    link = _index() / run.path.name
    is_ours = link.is_symlink() and link.readlink() == run.path
    if run.path.exists():
        shutil.rmtree(run.path)
    if is_ours:
        link.unlink()


def _open(entry: Path) -> RunDir:
    return RunDir(entry.parent / entry.readlink() if entry.is_symlink() else entry)


def is_recorded(run: RunDir) -> bool:
    """Whether the run was made in this home, rather than copied from somewhere."""
    return os.path.realpath(_index() / run.path.name) == os.path.realpath(run.path)


def all_runs() -> list[RunDir]:
    runs = (_open(entry) for entry in sorted(_index().glob("*")))
    return [run for run in runs if run.manifest_file.path.exists()]


def find_run(reference: str, even_broken: bool = False) -> RunDir:
    """The run with this name, or in this directory."""
    entry = _index() / reference
    if _NAME.fullmatch(reference) and os.path.lexists(entry):
        run = _open(entry)
        if not even_broken:
            run.manifest()
        return run
    run = RunDir(Path(os.path.expanduser(reference)).resolve())
    if os.path.exists(run.manifest_file.path):
        run.manifest()
        return run
    names = [run.path.name for run in all_runs()]
    hint = suggest(reference, names) if names else "Start one with `rlaunch up PROFILE`."
    raise NoSuchRunError(f"No run is named '{reference}'. {hint}")


def choose_run(reference: str | None, prefer: Callable[[RunDir], bool]) -> RunDir:
    """The named run; with no name, the only preferred one, or else the only one."""
    if reference is not None:
        return find_run(reference)
    runs = all_runs()
    fitting = [run for run in runs if prefer(run)] or runs
    if not fitting:
        raise UserError("There are no runs yet. Start one with `rlaunch up PROFILE`.")
    if len(fitting) > 1:
        raise UserError(f"Several runs fit. Name one: {', '.join(run.path.name for run in fitting)}.")
    return fitting[0]
