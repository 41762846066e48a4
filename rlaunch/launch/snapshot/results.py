"""Keeping what a run wrote into the project from a later launch of the same command, which writes the same names."""

import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from rlaunch.common.errors import some
from rlaunch.launch.snapshot import listing
from rlaunch.launch.snapshot.record import code_record
from rlaunch.launch.snapshot.working_copy import free_name
from rlaunch.runs import home, private
from rlaunch.runs.files import Record
from rlaunch.runs.rundir import RunDir

MAX_BYTES = 2 * 2**30
MAX_ENTRIES = 100_000
LAST_SAVE_SECONDS = 2


class SetAside(Struct, frozen=True):
    project: str
    into: str  # where those go that were replaced
    changed_at: dict[str, int]
    format: int = 1


def _record(run: RunDir) -> Record[SetAside] | None:
    folder = private.find(run.path) if private.is_owner(run.path) else None
    return Record(folder / "set-aside.json", SetAside) if folder else None


def _span(run: RunDir) -> tuple[float, float]:
    began, outcome = run.manifest().launches[0].time, run.outcome.read()
    ends = [outcome.time if outcome else began, *(record.ended or 0 for record in run.records().values())]
    return began, max(ends) + LAST_SAVE_SECONDS


def written_by(run: RunDir) -> list[str]:
    """The project's files that last changed while it or one of its reruns ran, smallest first."""
    if (code := code_record(run.code).read()) is None or run.manifest().built_in or not private.is_owner(run.path):
        return []
    project = code.root
    reruns = (one for one in home.all_runs() if (it := one.manifest_file.read()) and it.rerun_of == run.name)
    spans = [_span(one) for one in (run, *reruns)]

    def found() -> Iterator[tuple[int, str]]:
        for name in itertools.islice(listing.walk(project), MAX_ENTRIES):
            with suppress(OSError):
                status = os.lstat(os.path.join(project, name))
                if stat.S_ISREG(status.st_mode) and any(began <= status.st_mtime <= ended for began, ended in spans):
                    yield status.st_size, name

    return [
        name
        for _, name in sorted(found())
        if not listing.may_be_secret(name) and not name.endswith(listing.CODE_SUFFIXES)
    ]


def set_aside(names: list[str], earlier: RunDir, run: RunDir, notices: list[str]) -> None:
    """Copy these files of `earlier` until `run` has ended."""
    if not names or (record := _record(run)) is None or (code := code_record(earlier.code).read()) is None:
        return
    project, room, changed_at = code.root, MAX_BYTES, {}
    for name in names:
        with suppress(OSError):
            status = os.stat(path := os.path.join(project, name))
            if (room := room - status.st_size) >= 0:
                (copy := record.path.with_suffix("") / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy)
                changed_at[name] = status.st_mtime_ns
    record.write(SetAside(project, str(into := earlier.path / "replaced"), changed_at))
    notices.append(f"If this run writes over a file that {earlier.name} left in {project}, that is kept in {into}.")
    if unsafe := [name for name in names if name not in changed_at]:
        notices.append(
            f"{some(unsafe, 3)} could not be copied, or would pass {MAX_BYTES >> 30} GiB, and may be replaced."
        )


def _begins_with(path: str, start: Path) -> bool:
    with suppress(OSError), open(path, "rb") as now, start.open("rb") as then:
        return all(now.read(len(part)) == part for part in iter(lambda: then.read(2**20), b""))
    return False


def keep_replaced(run: RunDir) -> None:
    """Once `run` has ended. A file that it has only added to, or written alike, is not replaced."""
    if (record := _record(run)) is None or (aside := record.read()) is None:
        return
    copies = record.path.with_suffix("")
    for name, changed_at in aside.changed_at.items():
        path, kept = os.path.join(aside.project, name), Path(aside.into, name)
        is_untouched = os.path.exists(path) and os.stat(path).st_mtime_ns == changed_at
        if not (is_untouched or _begins_with(path, copies / name)) and Path(aside.into).parent.is_dir():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(copies / name, free_name(str(kept)) if kept.exists() else kept)
    record.remove()
    shutil.rmtree(copies, ignore_errors=True)
