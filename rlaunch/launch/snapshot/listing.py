"""Which of the user's files are source code."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from rlaunch.runs import home
from rlaunch.runs.files import Record

CODE_SUFFIXES = (".py", ".pyx", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".rs", ".jl", ".lua")
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".gin", ".ini", ".cfg", ".xml")
MAX_ENTRIES_OUTSIDE_GIT = 20_000
# At the root of code that was sent from another machine, without its repository.
SENT_RECORD = ".rlaunch-sent.json"
# Folders that hold installed packages or a run's output, by their name or by a file in them.
_OUTPUT_FOLDERS = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns"}
_OUTPUT_MARKS = ("pyvenv.cfg", "conda-meta", "run.json", "code.json")


class Listing(NamedTuple):
    """Paths are relative to `root`."""

    root: Path
    commit: str | None
    files: list[str]
    changed: list[str]  # those that the commit cannot give back
    named: list[Path]  # the source files that the command names
    problems: list[str]


class Sent(Struct, frozen=True):
    """What git said of the code on the machine that sent it."""

    commit: str | None
    files: list[str]
    changed: list[str]
    format: int = 1


def _git(folder: Path, *arguments: str) -> list[str] | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        answer = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    text = os.fsdecode(answer.stdout)
    return None if answer.returncode else [*filter(None, text.split("\0" if "-z" in arguments else "\n"))]


def tracked_files(root: Path) -> list[str]:
    return _git(root, "ls-files", "-z", "--recurse-submodules") or []


def named_files(folder: Path, words: Sequence[str]) -> list[Path]:
    """Also those inside a shell's command line, after `--flag=`, or as a module after `-m`."""
    parts = [part for word in words for part in (word, *re.split(r"""[\s=;&|"'()]+""", word)) if part]
    modules = re.findall(r"(?:^|\s)-m\s+([\w.]+)", " ".join(words))
    parts += [module.replace(".", "/") + end for module in modules for end in (".py", "/__init__.py", "/__main__.py")]
    paths = (folder / os.path.expanduser(part) for part in parts if part.endswith(CODE_SUFFIXES + SETTINGS_SUFFIXES))
    return list(dict.fromkeys(Path(os.path.realpath(path)) for path in paths if os.path.isfile(path)))


def _is_output(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _OUTPUT_FOLDERS or folder == home.home():
        return True
    return any(os.path.exists(folder / mark) for mark in _OUTPUT_MARKS)


def _walk(root: Path, top: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not _is_output(Path(folder, name))]
        prefix = os.path.relpath(folder, root) + "/"
        yield from ((prefix + name).removeprefix("./") for name in (*names, *(f"{name}/" for name in folders)))


def _untracked_source(root: Path, paths: list[str]) -> list[str]:
    """Programs write settings files too, so those count only in a folder such as `configs`."""

    @cache
    def is_output(folder: Path) -> bool:
        return folder != root and (is_output(folder.parent) or _is_output(folder))

    def is_source(path: str) -> bool:
        return path.endswith(CODE_SUFFIXES) or (
            path.endswith(SETTINGS_SUFFIXES) and bool(re.search(r"(?i)(^|/)(conf|configs?|cfgs?)/", path))
        )

    return [path for path in paths if is_source(path) and not is_output((root / path).parent)]


def _in_repository(root: Path, named: list[Path]) -> Listing:
    commit = next(iter(_git(root, "rev-parse", "--verify", "HEAD") or []), None)
    tracked = tracked_files(root)
    others = _git(root, "ls-files", "-z", "--others", "--exclude-standard") or []
    for repository in [path for path in others if path.endswith("/")]:  # git does not look into another's folder
        inside = _git(root / repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard") or []
        others += [repository + path for path in inside]
    edited = _git(root, "diff", "--name-only", "--no-renames", "-z", "HEAD")
    source = [path for path in tracked if path.endswith(CODE_SUFFIXES + SETTINGS_SUFFIXES)]
    # A submodule with edits is listed as its folder.
    edits = tuple(f"{path}/" for path in edited or ())
    changed = [path for path in source if edited is None or f"{path}/".startswith(edits)]
    untracked = {*_untracked_source(root, others), *(path for path in others if root / path in named)}
    return Listing(root, commit, sorted({*source, *untracked}), sorted({*changed, *untracked}), named, [])


def _in_plain_folder(root: Path, named: list[Path]) -> Listing:
    own = [str(path.relative_to(root)) for path in named if path.is_relative_to(root)]
    paths, problems = [], []
    for path in _walk(root, root):
        paths.append(path)
        if len(paths) > MAX_ENTRIES_OUTSIDE_GIT:
            paths = [str(one.relative_to(root)) for name in own for one in (root / name).parent.glob("*.py")]
            problems.append(
                f"{root} is no git repository and holds over {MAX_ENTRIES_OUTSIDE_GIT:,} files, so only the files "
                "that the command names and the Python files beside them are kept"
            )
            break
    files = sorted({*_untracked_source(root, paths), *own})
    return Listing(root, None, files, files, named, problems)


def list_source(folder: str, words: Sequence[str]) -> Listing | None:
    """The project that the command's script belongs to. None where the command runs no code of the user's."""
    cwd = Path(os.path.realpath(folder))
    named = named_files(cwd, words)
    script = next((path for path in named if path.suffix in CODE_SUFFIXES), None)
    start = cwd if script is None or script.is_relative_to(cwd) else script.parent
    for root in (script.parents if script else (cwd, *cwd.parents)) if words else ():
        if os.path.exists(root / SENT_RECORD) and (sent := Record(root / SENT_RECORD, Sent).read()):
            return Listing(root, sent.commit, sent.files, sent.changed, named, [])
    if words and (top := _git(script.parent if script else cwd, "rev-parse", "--show-toplevel")):
        return _in_repository(Path(top[0]), named)
    return _in_plain_folder(start, named) if script else None
