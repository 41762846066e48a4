"""The home, and the part of it that holds runs' secrets. A run's folder holds none, so it can be shared as it is.

Each run names its private folder. That folder names the run back, by what a rename keeps and a copy does not, and this
is also how rlaunch knows that a run was made here.
"""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from rlaunch.runs.files import Record


class Owner(Struct, frozen=True):
    dir: str
    fingerprint: tuple[int, int]
    own_inode: int  # changes when the whole home is restored from a backup
    format: int = 1


def home() -> Path:
    if chosen := os.environ.get("RLAUNCH_HOME"):
        return Path(chosen).expanduser().absolute()
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support/rlaunch"
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "rlaunch"


def private_folder() -> Path:
    """Only the user can read it."""
    home().mkdir(parents=True, exist_ok=True)
    (folder := home() / "private").mkdir(mode=0o700, exist_ok=True)
    return folder


def _pointer(shared: Path) -> Record[str]:
    return Record(shared / ".private", str, durable=True)


def _owner(folder: Path) -> Record[Owner]:
    return Record(folder / "owner.json", Owner, durable=True)


def _fingerprint(shared: Path) -> tuple[int, int]:
    """An inode alone will not do, since a deleted folder's is given out again."""
    return shared.stat().st_ino, _pointer(shared).path.stat().st_mtime_ns


def _place(shared: Path) -> str:
    """Relative if it is in the home, which may then be copied to another disk."""
    return os.path.realpath(shared).removeprefix(os.path.realpath(home()) + "/")


def find(shared: Path) -> Path | None:
    """The private folder that `shared` names. It may be another's, or missing."""
    if (named := _pointer(shared).read()) is None:
        return None
    # The home may have moved. Or a program may have been given another HOME, and only the full path leads there.
    here = home() / "private" / (Path(named).name.strip(".") or "none")
    return here if os.path.exists(here) else Path(named)


def is_owner(shared: Path) -> bool:
    """Whether `shared` is the very folder that its private folder was made for, and not a copy."""
    try:
        if (folder := find(shared)) is None or (owner := _owner(folder).read()) is None:
            return False
        is_restored = owner.own_inode != folder.stat().st_ino and owner.dir == _place(shared)
        return owner.fingerprint == _fingerprint(shared) or (is_restored and folder.parent == home() / "private")
    except OSError:
        return False


def is_from_this_home(shared: Path) -> bool:
    folder = find(shared)
    return folder is not None and folder.parent == home() / "private" and is_owner(shared)


def claim(shared: Path) -> Path:
    """The private folder of `shared` in this home. A new run gets a new one, and so does a copy."""
    folder = find(shared) if is_from_this_home(shared) else None
    if folder is None:
        (folder := private_folder() / secrets.token_hex(16)).mkdir(mode=0o700)
        _pointer(shared).write(str(folder))
    elif _pointer(shared).read() != str(folder):
        _pointer(shared).write(str(folder))
    _owner(folder).write(Owner(_place(shared), _fingerprint(shared), folder.stat().st_ino))
    return folder


def delete(shared: Path) -> None:
    if is_from_this_home(shared) and (folder := find(shared)):
        shutil.rmtree(folder)


def abandoned(known: Iterable[Path]) -> dict[Path, str]:
    """The private folders whose owners were deleted by hand, with where each was. The `known` ones may have moved."""
    in_use, found = {find(shared) for shared in known}, {}
    for folder in (home() / "private").glob("*"):
        if folder not in in_use and (owner := _owner(folder).read()):
            place = os.path.join(os.path.realpath(home()), owner.dir)
            # Where the folder above is missing too, its disk may only be unmounted.
            if os.path.isdir(os.path.dirname(place)) and find(Path(place)) != folder:
                found[folder] = place
    return found
