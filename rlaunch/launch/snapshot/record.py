"""The record of a run's code, and the copies of its files."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from rlaunch.common.errors import RunError
from rlaunch.launch.snapshot.listing import list_source
from rlaunch.runs.files import Record

CODE_FORMAT = 1
MAX_FILE_BYTES = 2 * 2**20
MAX_TOTAL_BYTES = 64 * 2**20
# Frozen code reaches Python through PYTHONPATH. These replace it, ignore it, or start a container without it.
_DROPS_SEARCH_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH\b)\S*|\bunset PYTHONPATH|\benv -i\b"
    r"|\bpython[\d.]* +(-[a-zA-Z]+ +)*-[bBOsuq]*[EIS]\w*|\b(docker|podman) +(run|exec|compose)\b"
)


class Code(Struct, frozen=True, kw_only=True):
    format: int = CODE_FORMAT
    root: str
    commit: str | None
    digest: str
    hashes: dict[str, str]  # of every source file, by its path from the root
    changed: list[str]  # the files that differ from the commit's, or that it lacks
    named: list[str] = []  # the files that the command names
    problems: list[str] = []
    unfrozen_by: str | None = None  # the words that keep Python from reading a frozen copy


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:12]


def hash_of(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


class Snapshot:
    """The files are held in memory, so that what is copied is what was hashed."""

    def __init__(self, code: Code, contents: dict[str, bytes]) -> None:
        self.code, self._contents = code, contents

    def write(self, folder: Path, whole: bool = False) -> None:
        """The changed files, which with the commit give back the code. With `whole`, every file."""
        for name in self._contents if whole else self._contents.keys() & self.code.changed:
            (path := folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._contents[name])
            with suppress(OSError):
                path.chmod(Path(self.code.root, name).stat().st_mode & 0o777 | 0o600)
        folder.mkdir(parents=True, exist_ok=True)
        code_record(folder).write(self.code)


def code_record(folder: Path) -> Record[Code]:
    return Record(folder / "code.json", Code, durable=True)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def take(folder: str, words: Sequence[str]) -> Snapshot | None:
    """The code that a command with these words runs in this folder, as it is now."""
    if (listing := list_source(folder, words)) is None:
        return None
    root, changed, problems = listing.root, set(listing.changed), list(listing.problems)
    contents, hashes, too_large, room = dict[str, bytes](), dict[str, str](), list[str](), MAX_TOTAL_BYTES
    # Python and changed files come first, so that data in a source file's format cannot crowd them out.
    for name in sorted(listing.files, key=lambda name: (not name.endswith(".py"), name not in changed)):
        try:
            path = os.path.join(root, name)  # pathlib would take longer than the reading
            status = os.stat(path)
            if status.st_size <= min(MAX_FILE_BYTES, room):
                with open(path, "rb", buffering=0) as file:
                    contents[name] = file.readall()
                hashes[name], room = hashlib.sha256(contents[name]).hexdigest()[:16], room - status.st_size
            elif name in changed or name.endswith(".py"):
                too_large.append(name)
                hashes[name] = hash_of(root / name) or ""
        except OSError:  # deleted since the commit
            continue
    if too_large:
        limits = f"{MAX_FILE_BYTES >> 20} MiB a file and {MAX_TOTAL_BYTES >> 20} MiB in all"
        problems.append(f"{_some(too_large)} would pass the limits of {limits}, and cannot be kept")
    named = [os.path.relpath(path, root) for path in listing.named]
    if apart := [name for name in named if name not in hashes]:
        problems.append(f"{_some(apart)} cannot be kept, being ignored by git or outside {root}")
        hashes |= {name: hash_of(root / name) or "" for name in apart}
    shell_text = [
        " ".join(words),
        *(os.fsdecode(contents.get(name, b"")) for name in named if not name.endswith(".py")),
    ]
    dropping = _DROPS_SEARCH_PATH.search(re.sub(r"(?m)^\s*#.*", "", "\n".join(shell_text)))
    code = Code(
        root=str(root), commit=listing.commit, digest=digest_of(sorted(hashes.items())),
        hashes=dict(sorted(hashes.items())), changed=listing.changed, named=named, problems=problems,
        unfrozen_by=dropping[0] if dropping else None,
    )  # fmt: skip
    return Snapshot(code, contents)


def read_frozen(folder: Path) -> Snapshot:
    """What `Snapshot.write` left with `whole`."""
    code = code_record(folder).read()
    if code is None or code.format > CODE_FORMAT:
        raise RunError(f"The frozen code in {folder} is missing or damaged. Start the run or its sweep anew.")
    paths = {name: folder / "files" / name for name in code.changed}
    return Snapshot(code, {name: path.read_bytes() for name, path in paths.items() if path.is_file()})
