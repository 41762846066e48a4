"""The user's runs: where they are recorded, and how a name finds one."""

import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from rlaunch.common.errors import UserError, some, suggest
from rlaunch.runs import migrations, private
from rlaunch.runs.private import home as home
from rlaunch.runs.private import private_folder as private_folder
from rlaunch.runs.rundir import RunDir

MAX_NAME_LENGTH = 80
_NAME = re.compile(r"\w[\w-]*")


class NoSuchRunError(UserError):
    pass


def inodes(run: RunDir) -> tuple[int, int] | None:
    try:
        return home().stat().st_ino, run.path.stat().st_ino
    except OSError:
        return None


def _index() -> Path:
    """Holds each run's directory, or a link to it."""
    return home() / "runs"


def tidy_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[: MAX_NAME_LENGTH - 20] or "run"


def is_valid_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and len(name) <= MAX_NAME_LENGTH and len(os.fsencode(name)) <= 200


def check_name(name: str) -> None:
    if not is_valid_name(name):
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
    migrations.upgrade_home()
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


def _index_entries(run: RunDir) -> list[Path]:
    place = os.path.realpath(run.path)
    if os.path.realpath(usual := _index() / run.name) == place and _NAME.fullmatch(run.name):
        return [usual]
    return [entry for entry in sorted(_index().glob("*")) if os.path.realpath(_open(entry).path) == place]


def delete_run(run: RunDir) -> None:
    links = [entry for entry in _index_entries(run) if entry.is_symlink()]
    if run.path.exists():
        private.delete(run.path)
        shutil.rmtree(os.path.realpath(run.path))
    for link in links:
        link.unlink()


def _renamed(lost: Path) -> Path | None:
    """The folder beside it that was once `lost`."""
    with suppress(OSError):
        for record in lost.parent.glob("*/run.json"):
            manifest = RunDir(record.parent).manifest_file.read()
            if manifest and manifest.launches[-1].dir == str(lost):
                return record.parent
    return None


def _open(entry: Path) -> RunDir:
    if not entry.is_symlink():
        return RunDir(entry)
    target = entry.parent / entry.readlink()
    if target.is_symlink():  # a live run's path is a link only while it stands in for the path before a rename
        target = Path(os.path.realpath(target))
    return RunDir(target if os.path.exists(target) else _renamed(target) or target, entry.name)


def is_recorded(run: RunDir) -> bool:
    """Whether this home lists the run."""
    return bool(_index_entries(run))


def record_run(run: RunDir) -> RunDir:
    """List a run that was copied or moved here, so that `status` and `down` find it. It may get a new name."""
    if entries := _index_entries(run):
        if not entries[0].exists():  # it was found by the name that it once had
            entries[0].unlink()
            entries[0].symlink_to(run.path)
        return RunDir(run.path, entries[0].name)
    _index().mkdir(parents=True, exist_ok=True)
    former = Path(run.manifest().launches[-1].dir)
    if (link := _index() / former.name).is_symlink() and link.readlink() == former and not former.exists():
        link.unlink()
    for entry in _free_paths(tidy_name(run.path.name), None, numbered=True):
        with suppress(FileExistsError):
            entry.symlink_to(run.path)
            return RunDir(run.path, entry.name)
    raise AssertionError("numbered names never run out")


def all_runs() -> list[RunDir]:
    """Damaged ones too: `RunDir.manifest` says what is wrong with them."""
    runs: dict[str, RunDir] = {}
    for entry in sorted(_index().glob("*"), key=Path.is_symlink):  # a live run that is renamed leaves a link
        if os.path.exists((run := _open(entry)).manifest_file.path):
            runs.setdefault(os.path.realpath(run.path), run)
    return sorted(runs.values(), key=lambda run: run.name)


def names() -> list[str]:
    return sorted(os.listdir(_index())) if _index().is_dir() else []


def unended_runs(leaving_out: Collection[str] = ()) -> list[RunDir]:
    """Those that are queued or live, or that vanished. It takes one `stat` for each run that has ended."""
    index, mark = _index(), RunDir(Path()).unended_mark
    runs = (
        _open(index / name) for name in names() if name not in leaving_out and os.path.exists(f"{index}/{name}/{mark}")
    )
    return list({os.path.realpath(run.path): run for run in runs}.values())


def listed_run(name: str) -> RunDir | None:
    """The run of this name in the home, damaged or not."""
    entry = _index() / name
    return _open(entry) if "/" not in name and name.strip(".") and os.path.lexists(entry) else None


def hosts_folder() -> Path:
    """Holds what is remembered of other machines, and the runs that were fetched from them."""
    return home() / "hosts"


def fetched_run(host: str, name: str) -> RunDir:
    return RunDir(hosts_folder() / host / "runs" / name, f"{host}:{name}")


def fetched_runs() -> list[RunDir]:
    folders = (record.parent for record in sorted(hosts_folder().glob("*/runs/*/run.json")))
    return [fetched_run(folder.parent.parent.name, folder.name) for folder in folders]


def _at_path(reference: str) -> RunDir:
    """Under its name in this home, or else under a path that leads to it."""
    path = Path(os.path.realpath(os.path.expanduser(reference)))
    if entries := _index_entries(RunDir(path)):
        return RunDir(path, entries[0].name)
    return RunDir(path, f"./{path.relative_to(Path.cwd())}" if Path.cwd() in path.parents else str(path))


def find_run(reference: str, even_broken: bool = False) -> RunDir:
    """The run with this name or in this directory, or the copy that was fetched of HOST:NAME."""
    if run := listed_run(reference):
        if not even_broken:
            run.manifest()
        return run
    if os.path.exists(RunDir(Path(os.path.expanduser(reference))).manifest_file.path):
        run = _at_path(reference)
        run.manifest()
        return run
    host, colon, name = reference.partition(":")
    if colon and "/" not in reference and os.path.exists((copy := fetched_run(host, name)).manifest_file.path):
        return copy
    hint = suggest(reference, known) if (known := names()) else "Start one with `rlaunch up PROFILE`."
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
        raise UserError(f"Several runs fit. Name one: {some([run.name for run in fitting])}.")
    return fitting[0]
