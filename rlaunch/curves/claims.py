"""How a run's Python processes report the event files that they write. hook/sitecustomize.py is their half."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlaunch.runs.rundir import RunDir

CLAIMS_VARIABLE = "RLAUNCH_EVENT_CLAIMS"
HOOK_FOLDER = str(Path(__file__).with_name("hook"))


def _folder(run: RunDir) -> Path:
    """In the state folder, which each launch empties: a run from elsewhere cannot bring claims along."""
    return run.keeper.path.with_name("event-claims")


def with_hook(environ: Mapping[str, str], run: RunDir) -> dict[str, str]:
    """The environment for one of the user's programs."""
    search_path = environ.get("PYTHONPATH")
    search_path = f"{HOOK_FOLDER}{os.pathsep}{search_path}" if search_path else HOOK_FOLDER
    return {**environ, "PYTHONPATH": search_path, CLAIMS_VARIABLE: str(_folder(run))}


def read_claims(run: RunDir, known: set[str]) -> Iterator[tuple[Path, Path]]:
    """For each claim not yet `known`: the file, and where a hard link to it may be."""
    folder = _folder(run)
    for name in os.listdir(folder) if folder.is_dir() else ():
        if name not in known and "." not in name:
            yield (folder / name).readlink(), folder / f"{name}.data"
            known.add(name)
