"""Which of the user's files are source: the code and the settings, and not the data, the output or the secrets."""

import itertools
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from msgspec import Struct

from rlaunch.runs import home
from rlaunch.runs.files import Record

CODE_SUFFIXES = (
    ".py", ".pyx", ".pxd", ".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".mk", "Makefile", ".c", ".cc", ".cpp", ".cu",
    ".h", ".hpp", ".rs", ".go", ".jl", ".lua", ".R", ".js", ".rb", ".pl",
)  # fmt: skip
SETTINGS_SUFFIXES = (
    ".yaml", ".yml", ".toml", ".json", ".json5", ".jsonnet", ".gin", ".ini", ".cfg", ".conf", ".flags", ".args",
    ".xml", ".urdf", ".j2", ".jinja",
)  # fmt: skip
SOURCE_SUFFIXES = CODE_SUFFIXES + SETTINGS_SUFFIXES
MAX_ENTRIES_OUTSIDE_GIT = 20_000
# At the root of code that was sent from another machine, without its repository.
SENT_RECORD = ".rlaunch-sent.json"
# A folder with one of these holds installed packages or a run.
FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta", "run.json", "code.json")
CONFIGURATION = re.compile(r"(?i)conf|cfg|param|setting|option")
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages", "wandb", "mlruns"}
_OUTPUT_NAME = re.compile(
    r"(?i)(?<![a-z])(out|outputs?|multirun|runs?|logs?|logdir|results?|checkpoints?|ckpts?|saved?|metrics|scores|stats)"
    r"(?![a-z])|\d{4}-?\d\d-?\d\d"
)
# Of a flag or a settings file. `run.yaml` and `--log-config` are read, and `--results` is written.
_WRITTEN_NAME = re.compile(
    r"(?i)(?<![a-z])(out(put|file)?s?|results?|save|scores|stats)(?![a-z])|^-+(log|metrics)(.file)?$"
)
_OUTPUT_FILE = re.compile(r"\.(pt|pth|ckpt|safetensors|zip|pkl|npz|log|jsonl)$|tfevents|(progress|monitor)\.csv$")
_SECRET_NAME = re.compile(r"(?i)\.env(rc|\..*)?|\.netrc|id_(rsa|ecdsa|ed25519)|.*\.(pem|key)|.*(secret|credential).*")


class Sent(Struct, frozen=True):
    """The listing of the machine that sent the code. Paths are relative to the root."""

    commit: str | None
    files: list[str]
    private: list[str] = []
    links: list[str] = []
    roots: list[str] = []
    libraries: list[str] = []
    format: int = 2


def may_be_secret(path: str | Path) -> bool:
    return bool(_SECRET_NAME.fullmatch(os.path.basename(path)))


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def git(root: str, *arguments: str, cwd: str | None = None) -> bytes | None:
    """Only for commands that start no program of the repository's, since it may be another user's.

    git does not look for such a repository, as a folder that is mounted in a container is. It opens one that is named.
    """
    command = ["git", "--no-optional-locks", f"--git-dir={root}/.git", f"--work-tree={root}"]
    command += ["-c", "core.fsmonitor=", "-c", "protocol.allow=never"]
    try:
        answer = subprocess.run(
            [*command, *arguments], cwd=cwd or root, stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return None if answer.returncode else answer.stdout


def _git_paths(root: str, *arguments: str, cwd: str | None = None) -> list[str] | None:
    answer = git(root, "ls-files", "-z", *arguments, cwd=cwd)
    return None if answer is None else [*filter(None, os.fsdecode(answer).split("\0"))]


def tracked_files(root: Path) -> list[str]:
    return _git_paths(str(root), "--recurse-submodules") or []


def head_commit(root: str) -> str | None:
    return os.fsdecode(git(root, "rev-parse", "--verify", "HEAD") or b"").strip() or None


def folder_with(marks: Sequence[str], start: str) -> str | None:
    """The nearest folder, from `start` upwards, that holds one of `marks`."""
    folders = (Path(start), *Path(start).parents)
    return next((str(folder) for folder in folders if any(os.path.exists(folder / mark) for mark in marks)), None)


def is_code(path: str) -> bool:
    if path.endswith(CODE_SUFFIXES) or "." in os.path.basename(path):
        return path.endswith(CODE_SUFFIXES)
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False


def named_files(folder: Path, words: Sequence[str]) -> list[Path]:
    """The source files that a command names: as a word, in a shell's line, after `--flag=`, or as `-m module`."""
    parts = [part for word in words for part in re.split(r"""[\s=;&|@"'()]+""", word) if part]
    values = [(flag, part) for flag, part in itertools.pairwise(parts) if flag[0] == "-"]
    outputs = {part for flag, part in values if _WRITTEN_NAME.search(flag)}
    # A file of arguments may have any name, but the weights that `--params` names are data.
    lists = {word[1:] for word in words if word.startswith("@")}
    lists |= {part for flag, part in values if re.search("conf|cfg|flag|param", flag) and part.endswith(".txt")}
    listed = {os.path.join(folder, os.path.expanduser(part)) for part in lists}
    modules = re.findall(r"(?:^|\s)-m\s+([\w.]+)", " ".join(words))
    parts += [module.replace(".", "/") + end for module in modules for end in (".py", "/__init__.py", "/__main__.py")]
    parts += ["Makefile"] * ("make" in parts)
    paths = (
        os.path.join(folder, os.path.expanduser(part))
        for part in (*words, *parts)
        if part not in outputs or part.endswith(CODE_SUFFIXES)
    )
    files = filter(os.path.isfile, paths)
    source = (path for path in files if path.endswith(SETTINGS_SUFFIXES) or path in listed or is_code(path))
    real = dict.fromkeys(Path(os.path.realpath(path)) for path in source)
    return [path for path in real if not _is_installed(path)]


def _is_installed(path: Path) -> bool:
    """As a wrapper of the system's or a program of an environment is."""
    in_environment = any(os.path.exists(path.parent.parent / mark) for mark in FOREIGN_MARKS[:2])
    is_program = path.parent.name in ("bin", "sbin", "shims") and "." not in path.name
    is_system = is_program and (path.is_relative_to("/usr") or any(part[0] == "." for part in path.parts))
    return in_environment or is_system or "site-packages" in path.parts


def _is_foreign(folder: str) -> bool:
    name = os.path.basename(folder)
    if name.startswith(".") or name in _FOREIGN_FOLDERS or folder == os.path.realpath(home.home()):
        return True
    return any(os.path.exists(os.path.join(folder, mark)) for mark in FOREIGN_MARKS)


def walk(top: str) -> Iterator[str]:
    """As git lists a folder: a link or another repository is one entry."""
    for folder, folders, names in os.walk(top):
        prefix = os.path.join(os.path.relpath(folder, top), "").removeprefix("./")
        own = [name for name in folders if not _is_foreign(os.path.join(folder, name))]
        folders[:] = [name for name in own if not os.path.exists(os.path.join(folder, name, ".git"))]
        yield from (prefix + name for name in (*names, *own))


def _source_among(top: str, tracked: list[str], untracked: list[str]) -> Iterator[str]:
    """Programs write settings files too, and copies of their code. Those must not make each run's code another."""
    names = defaultdict(list)
    for path in (*tracked, *untracked):
        folder, _, name = path.rpartition("/")
        names[folder].append(name)

    @cache
    def holds_output(folder: str) -> bool:
        parent, _, name = folder.rpartition("/")
        if not folder or holds_output(parent) or _is_foreign(os.path.join(top, folder)):
            return bool(folder)
        if "__init__.py" in names[folder] or CONFIGURATION.search(folder):
            return False
        has_code = any(one.endswith(CODE_SUFFIXES) for one in names[folder])
        signs = bool(_OUTPUT_NAME.search(name)) + any(map(_OUTPUT_FILE.search, names[folder]))
        return signs > has_code

    for path in tracked:
        if path.endswith(".json") and not CONFIGURATION.search(path):
            if not _OUTPUT_NAME.search(path):
                yield path
        elif path.endswith(SETTINGS_SUFFIXES) or is_code(os.path.join(top, path)):
            yield path
    for path in untracked:
        if path.endswith(SETTINGS_SUFFIXES):
            is_source = CONFIGURATION.search(path) or not (path.endswith(".json") or _WRITTEN_NAME.search(path))
        else:
            is_source = is_code(os.path.join(top, path))
        if is_source and not holds_output(path.rpartition("/")[0]):
            yield path


@dataclass
class Listing:
    """All paths are real and absolute."""

    roots: list[str] = field(default_factory=list)  # the project, its libraries, and the folders that it links to
    files: set[str] = field(default_factory=set)
    private: set[str] = field(default_factory=set)  # those files that must stay out of a run's folder
    links: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)

    def add_root(self, folder: str) -> None:
        if not any(is_within(folder, root) for root in self.roots):
            self.roots.append(folder)
            self._add_folder(folder)

    def add_named(self, paths: Iterable[str]) -> None:
        """A run was given these, so they are kept even if git ignores them or they lie outside the project."""
        for path in set(paths) - self.files:
            self.files.add(path)
            if self._is_private(path):
                self.private.add(path)

    def _is_private(self, path: str) -> bool:
        if may_be_secret(path) or not any(is_within(path, root) for root in self.roots):
            return True
        repository = folder_with([".git"], os.path.dirname(path))
        return bool(repository and not _git_paths(repository, "--cached", "--others", "--exclude-standard", "--", path))

    def _entries(self, top: str) -> tuple[list[str], list[str], bool]:
        """The tracked and the untracked paths under `top`, and whether they may be ones that git ignores."""
        if repository := folder_with([".git"], top):
            tracked = _git_paths(repository, "--cached", cwd=top)
            untracked = _git_paths(repository, "--others", "--exclude-standard", cwd=top)
            if tracked or untracked:
                return tracked or [], untracked or [], False
        paths = list(itertools.islice(walk(top), MAX_ENTRIES_OUTSIDE_GIT + 1))
        if len(paths) > MAX_ENTRIES_OUTSIDE_GIT:
            self.problems.append(
                f"{top} is no git repository and holds over {MAX_ENTRIES_OUTSIDE_GIT:,} files, so only the code at "
                "its top, in its Python packages and in its configuration folders is kept"
            )
            paths = [path for path in os.listdir(top) if not _is_foreign(os.path.join(top, path))]
            for name in list(paths):
                if CONFIGURATION.search(name) or os.path.exists(os.path.join(top, name, "__init__.py")):
                    inside = itertools.islice(walk(os.path.join(top, name)), MAX_ENTRIES_OUTSIDE_GIT)
                    paths += [f"{name}/{path}" for path in inside]
        return [], paths, repository is not None

    def _add_folder(self, top: str) -> None:
        tracked, untracked, is_private = self._entries(top)
        for name in _source_among(top, tracked, untracked):
            if not may_be_secret(path := os.path.join(top, name)):
                if os.path.islink(path):
                    self.links.add(path)
                    path = os.path.realpath(path)
                self.files.add(path)
                self.private.update([path] * is_private)
        # Sparing the entries that look like files saves a `stat` for each one of a data set.
        for name in (name.rstrip("/") for name in (*tracked, *untracked) if not re.search(r"\w\.[a-z]\w{0,3}$", name)):
            if not os.path.isdir(path := os.path.join(top, name)):
                continue
            if os.path.islink(path):
                self._add_link(path)
            elif os.path.exists(os.path.join(path, ".git")) and path != top and name != ".":
                self._add_folder(path)

    def _add_link(self, path: str) -> None:
        self.links.add(path)
        target = os.path.realpath(path)
        if is_within(path, target) or _is_foreign(target) or _OUTPUT_NAME.search(os.path.basename(path)):
            return
        first = itertools.islice(walk(target), 1000)  # a link to a data set is not searched to its end
        if CONFIGURATION.search(os.path.basename(path)) or any(name.endswith(CODE_SUFFIXES) for name in first):
            self.add_root(target)


def read_sent(root: str) -> Sent | None:
    return Record(Path(root, SENT_RECORD), Sent).read()


def project_root(script: Path | None, cwd: str) -> str | None:
    """The repository of the script, or else its folder. None where the command runs no code of the user's."""
    start = str(script.parent) if script else cwd
    plain = cwd if script is None or script.is_relative_to(cwd) else start
    root = folder_with([SENT_RECORD, ".git"], start)
    if root and script and not read_sent(root) and git(root, "check-ignore", "--quiet", "--", start) is not None:
        return plain if plain != root else start  # the repository ignores all of it, as one of dotfiles does
    return root or (plain if script else None)


def library_root(folder: str) -> str:
    """A library in `src` may read files beside that folder."""
    parent = os.path.dirname(folder)
    is_part = any(os.path.exists(os.path.join(parent, name)) for name in ("pyproject.toml", "setup.py"))
    return parent if is_part else folder
