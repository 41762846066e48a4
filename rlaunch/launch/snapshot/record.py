"""A snapshot: the user's source files at one moment, and the record that names them."""

import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from rlaunch.common.errors import RunError, some
from rlaunch.launch.snapshot import listing as source
from rlaunch.launch.snapshot.listing import SENT_RECORD, Listing, Sent, is_within
from rlaunch.runs import migrations, private
from rlaunch.runs.files import Record, replacing

CODE_FORMAT = 2
MAX_FILE_BYTES = 2 * 2**20
MAX_TOTAL_BYTES = 64 * 2**20
# An editable install is led to its copy through PYTHONPATH. These replace that variable, or ignore it.
_DROPS_SEARCH_PATH = re.compile(
    r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH\b)\S*|\bunset PYTHONPATH|\benv -i\b"
    r"|\bpython[\d.]* +(-[WX] +\S+ +|-\S+ +)*-[bBOsuq]*[EI]\w*"
)
_COMMON_MODULES = {"setup", "conftest", "test", "tests", "docs", "examples", "build"}


class Command(NamedTuple):
    folder: str
    words: Sequence[str]


class Code(Struct, frozen=True, kw_only=True):
    """Paths are relative to `root`, and may lead out of it."""

    format: int = CODE_FORMAT
    root: str
    commit: str | None
    digest: str
    hashes: dict[str, str]  # of every source file
    named: list[str] = []  # the files that the commands name
    executable: list[str] = []
    private: list[str] = []  # kept in the home, since a run's folder may be shared
    too_large: list[str] = []  # hashed, but not kept
    left_out: list[str] | None = None  # files beside these that look like source, such as those that git ignores
    links: dict[str, str] = {}  # those that lead to source files, and where to
    roots: list[str] = field(default_factory=lambda: ["."])  # the folders that were searched
    libraries: list[str] = []  # those that the interpreter imports from
    folders: list[str] = field(default_factory=lambda: ["."])  # the caller's, and then those that the commands start in
    is_sent: bool = False
    unfrozen_by: str | None = None  # words that lead out of a working copy, back to the files under `unfrozen`
    unfrozen: list[str] = []
    problems: list[str] = []

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:12]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def hash_of(path: Path | str) -> str | None:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def code_record(folder: Path) -> Record[Code]:
    return Record(folder / "code.json", Code, durable=True, upgrade=migrations.code)


def _stored(folder: Path, name: str) -> str:
    return os.path.join(folder, "files", *("_parent" if part == ".." else part for part in name.split("/")))


def _in_home(name: str) -> Path:
    return private.home() / "private" / "code" / os.path.basename(name)


class Snapshot:
    """A new one holds its files in memory, so that what is stored is what was hashed."""

    def __init__(self, code: Code, contents: dict[str, bytes], folder: Path | None = None) -> None:
        self.code, self._contents, self._folder = code, contents, folder

    @classmethod
    def open(cls, folder: Path) -> "Snapshot":
        code = code_record(folder).read()
        if code is None or code.format > CODE_FORMAT:
            raise RunError(f"The code in {folder} is missing or damaged. Start the run or its sweep anew.")
        return cls(code, {}, folder)

    @property
    def names(self) -> list[str]:
        return [name for name in self.code.hashes if name not in self.code.too_large]

    def _copies(self, name: str) -> Iterator[bytes | None]:
        code = self.code
        yield self._contents.get(name)
        for path in (self._folder and _stored(self._folder, name), _in_home(code.hashes[name]), code.path(name)):
            if path and os.path.isfile(path):
                with suppress(OSError):
                    yield Path(path).read_bytes()
        if code.commit and code.commit.isalnum():
            yield source.git(code.root, "cat-file", "blob", f"{code.commit}:{name}")

    def find(self, name: str) -> bytes | None:
        """From wherever a file with the recorded hash still is."""
        copies = (content for content in self._copies(name) if content is not None)
        return next((content for content in copies if _hash(content) == self.code.hashes[name]), None)

    def read(self, name: str) -> bytes:
        if (content := self.find(name)) is None:
            raise RunError(
                f"{name} is no longer kept as it was, either in {self._folder} or in {self.code.root}. "
                "Restore it, or run today's code with `rlaunch rerun --latest-code`."
            )
        return content

    def write(self, folder: Path) -> None:
        """A file that the project's last snapshot has too is a hard link to that one, and takes no space."""
        code, private_names = self.code, set(self.code.private)
        last = private.private_folder() / "code" / f"last-{digest_of([code.root])}"
        last.parent.mkdir(exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        for name in self.names:
            content = self.read(name)
            if name in private_names:
                if hash_of(path := _in_home(code.hashes[name])) != code.hashes[name]:
                    with replacing(path, private=True) as file:
                        file.write(content)
                continue
            target, earlier = Path(_stored(folder, name)), _stored(self._folder or last, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            with suppress(OSError):
                if hash_of(earlier) == code.hashes[name]:
                    os.link(earlier, target)
            if not target.exists():
                target.write_bytes(content)
                target.chmod(0o444)
        code_record(folder).write(code)
        with suppress(OSError):
            last.unlink(missing_ok=True)
            last.symlink_to(folder)

    def unpack(self, base: str, top: str = "/") -> None:
        """Make `base` hold the files and the links as `top` did."""
        code, executable = self.code, set(self.code.executable)

        def place(name: str) -> Path:
            return Path(base, os.path.relpath(code.path(name), top))

        for name in code.folders:
            place(name).mkdir(parents=True, exist_ok=True)
        for name in self.names:
            (path := place(name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(name))
            path.chmod(0o755 if name in executable else 0o644)
        for name, target in code.links.items():
            (path := place(name)).parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(os.path.relpath(place(target), path.parent))

    @property
    def top(self) -> str:
        """The deepest folder that holds all of it."""
        code = self.code
        parents = (os.path.dirname(code.path(name)) for name in (*code.hashes, *code.links))
        return os.path.commonpath([code.root, *map(code.path, code.folders), *parents])

    def exported(self, into: Path, path: str | Path) -> Path:
        """Where `export` puts this real path. One that the snapshot does not reach may lie outside `into`."""
        return Path(os.path.normpath(into / os.path.relpath(path, self.top)))

    def export(self, into: Path) -> str:
        """Write a project that has this commit and digest on any machine. Returns the caller's folder within it."""
        code = self.code
        self.unpack(str(into), self.top)
        for path in map(code.path, code.too_large):
            self.exported(into, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, self.exported(into, path))
        (root := self.exported(into, code.root)).mkdir(parents=True, exist_ok=True)
        sent = Sent(code.commit, list(code.hashes), code.private, list(code.links), code.roots, code.libraries)
        Record(root / SENT_RECORD, Sent).write(sent)
        return os.path.relpath(code.path(code.folders[0]), self.top)

    def texts(self) -> Iterator[bytes]:
        return filter(None, map(self.find, self.names))

    def digest_now(self, notices: list[str]) -> str:
        """Of what a run that starts now in a working copy will read: `digest`, unless something is not frozen."""
        code = self.code
        folders = [*map(code.path, code.unfrozen)]
        live = {*code.too_large, *(n for n in code.hashes if any(is_within(code.path(n), one) for one in folders))}
        edited = {name: now for name in sorted(live) if (now := hash_of(code.path(name))) != code.hashes[name]}
        if not edited:
            return code.digest
        notices.append(f"{some(list(edited), 3)} cannot be frozen and has changed, so this run counts as other code.")
        return digest_of([code.digest, edited])

    def limits_of_freezing(self) -> list[str]:
        notices = [f"{problem}." for problem in self.code.problems]
        if self.code.unfrozen_by:
            notices.append(
                f"`{self.code.unfrozen_by}` leads a run out of its copy of the code, so a later edit may reach it. "
                "Such a run is compared apart. Use relative paths, and extend PYTHONPATH: PYTHONPATH=$PYTHONPATH:src."
            )
        return notices


def _read_all(paths: Iterable[str], contents: dict[str, bytes], too_large: list[str]) -> None:
    room = MAX_TOTAL_BYTES - sum(map(len, contents.values()))
    # Code comes first, so that data in the format of a settings file cannot crowd it out.
    for path in sorted(set(paths) - {*contents, *too_large}, key=lambda p: (p.endswith(source.SETTINGS_SUFFIXES), p)):
        with suppress(OSError):  # deleted since the commit
            if (size := os.stat(path).st_size) <= min(MAX_FILE_BYTES, room) and os.path.isfile(path):
                with open(path, "rb", buffering=0) as file:
                    contents[path], room = file.readall(), room - size
            elif path.endswith(source.CODE_SUFFIXES):  # a settings file of that size is data
                too_large.append(path)


def _is_imported(folder: str, texts: Iterable[bytes]) -> bool:
    """Whether the texts name one of its modules. An environment may have other projects installed into it too."""
    modules = (name.removesuffix(".py") for name in os.listdir(folder))
    names = b"|".join(name.encode() for name in modules if name.isidentifier() and name not in _COMMON_MODULES)
    use = re.compile(rb"""(?:import|from|,|-m|_target_:)\s+(?:%b)\b|["' =](?:%b)(?:[.:]\w|["']\))""" % (names, names))
    return bool(names) and any(map(use.search, texts))


def _folders_reached(text: bytes, starts: list[str]) -> Iterator[str]:
    """The folders of code that a script adds to its search path by hand, as with `sys.path.append("../lib")`."""
    for way, line in re.findall(r"(?m)^[^#\n]*?(sys\.path\.|PYTHONPATH=|\bcd )(.*)", os.fsdecode(text)):
        names = re.findall(r"(?<![\w.])\.\.(?:/[\w.-]+)*", line)
        names += re.findall(r"""(?<![^"':])~?(?:/[\w.-]+){2,}""", line) if way != "cd " else []
        for name in names:
            for folder in (os.path.realpath(os.path.join(start, os.path.expanduser(name))) for start in starts):
                has_modules = any(itertools.chain(Path(folder).glob("*.py"), Path(folder).glob("*/__init__.py")))
                if has_modules and "site-packages" not in folder:
                    yield folder


def _absolute_mentions(roots: list[str], contents: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """Where the source names itself by an absolute path: the words, and the path."""
    home = os.path.expanduser("~")
    for root in roots:
        starts = ("~", "$HOME", "${HOME}") if is_within(root, home) else ()
        spellings = [os.fsencode(one) for one in (root, *(start + root.removeprefix(home) for start in starts))]
        mention = re.compile(
            rb"""(?m)^[^#\n]*?((\bcd |chdir\(|PYTHONPATH=.*?|sys\.path.*?)?["']?(?:%b)((?:/[\w.-]+)*))(?![\w.-])"""
            % b"|".join(map(re.escape, spellings))
        )
        for text in (text for text in contents.values() if any(spelling in text for spelling in spellings)):
            for words, is_searched, rest in mention.findall(text):
                if (path := root + os.fsdecode(rest)) in contents or is_searched:
                    yield os.fsdecode(words).strip("'\""), path


def _ways_out(
    listing: Listing, libraries: list[str], contents: Mapping[str, bytes], scripts: list[bytes]
) -> dict[str, str]:
    """The user's own files and folders that a run would reach from its copy, each with the words that lead there."""
    ways = {path: words for words, path in _absolute_mentions(listing.roots, contents)}
    if match := _DROPS_SEARCH_PATH.search(re.sub(r"(?m)^\s*#.*", "", os.fsdecode(b"\n".join(scripts)))):
        # A script finds the modules beside it without PYTHONPATH, unless Python is isolated.
        is_isolated = re.search(r" -\w*I\w*$", match[0])
        ways |= {folder: match[0] for folder in libraries if folder != listing.roots[0] or is_isolated}
    return ways


def _left_out(files: set[str]) -> Iterator[str]:
    for folder in {os.path.dirname(path) for path in files}:
        with suppress(OSError):
            paths = (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(source.SOURCE_SUFFIXES))
            yield from (path for path in paths if path not in files)


def _take(root: str, folders: list[str], named: list[str], importable: list[str], words: bytes) -> Snapshot:
    def relative(paths: Iterable[str]) -> list[str]:
        return [path[len(root) + 1 :] if path.startswith(root + "/") else os.path.relpath(path, root) for path in paths]

    def absolute(names: Iterable[str]) -> list[str]:
        return [os.path.normpath(os.path.join(root, name)) for name in names]

    contents, too_large, libraries = dict[str, bytes](), list[str](), list[str]()
    if sent := source.read_sent(root):
        files, hidden, sent_links = (set(absolute(names)) for names in (sent.files, sent.private, sent.links))
        listing = Listing(absolute(sent.roots or ["."]), files, hidden, sent_links)
        libraries, importable = absolute(sent.libraries), []
    else:
        (listing := Listing()).add_root(root)
        for script in filter(source.is_code, named):
            if not any(is_within(script, folder) for folder in listing.roots):
                listing.add_root(source.project_root(Path(script), os.path.dirname(script)) or root)
    listing.add_named(named)
    _read_all(named, contents, too_large)
    if not sent:
        for script, text in [(os.path.join(folders[-1], "."), words), *contents.items()]:
            for folder in _folders_reached(text, [os.path.dirname(script), folders[-1]]):
                listing.add_root(folder)
    while True:  # a library may import another
        _read_all(listing.files, contents, too_large)
        rest = (folder for folder in importable if folder not in libraries)
        used = [f for f in rest if is_within(f, root) or _is_imported(f, [words, *contents.values()])]
        if not used:
            break
        for folder in used:
            listing.add_root(folder if is_within(folder, root) else source.library_root(folder))
        libraries = [folder for folder in importable if folder in (*libraries, *used)]

    hashes = {path: _hash(content) for path, content in contents.items()}
    hashes |= {path: hash_of(path) or "" for path in too_large}
    targets = {link: os.path.realpath(link) for link in sorted(listing.links)}
    targets = {link: to for link, to in targets.items() if to in contents or any(is_within(p, to) for p in contents)}
    by_name = dict(sorted(zip(relative(hashes), hashes.values(), strict=True)))
    links = dict(zip(relative(targets), relative(targets.values()), strict=True))
    if too_large:
        limits = f"{MAX_FILE_BYTES >> 20} MiB a file and {MAX_TOTAL_BYTES >> 20} MiB in all"
        listing.problems.append(f"{some(relative(too_large), 3)} would pass the limits of {limits}, and is not kept")
    ways_out = _ways_out(listing, libraries, contents, [words, *(contents.get(path, b"") for path in named)])
    code = Code(
        root=root,
        commit=sent.commit if sent else source.head_commit(root),
        digest=digest_of([*by_name.items(), *links.items()]),
        hashes=by_name,
        named=relative(named),
        executable=sorted(relative(path for path in contents if os.access(path, os.X_OK))),
        private=sorted(relative(listing.private & contents.keys())),
        too_large=relative(too_large),
        left_out=sorted(relative(_left_out({*contents, *targets}))),
        links=links,
        roots=relative(listing.roots),
        libraries=relative(libraries),
        folders=relative(dict.fromkeys(folders)),
        is_sent=sent is not None,
        unfrozen_by=next(iter(ways_out.values()), None),
        unfrozen=relative(ways_out),
        problems=listing.problems,
    )
    return Snapshot(code, dict(zip(relative(contents), contents.values(), strict=True)))


def _program_text(word: str, search_path: str | None) -> bytes:
    """A program that a package installs is a few lines, which import that package."""
    with suppress(OSError), open(shutil.which(word, path=search_path) or "", "rb") as file:
        return file.read(2000) if file.read(2) == b"#!" else b""
    return b""


def take(
    cwd: str, commands: Sequence[Command], importable: Sequence[str] = (), search_path: str | None = None
) -> Snapshot | None:
    """The code that these commands run, as it is now. None where they run no code of the user's.

    `importable` are the folders of source that their interpreters import from, and `search_path` is their PATH.
    """
    if not (commands := [command for command in commands if command.words]):
        return None
    folders = [os.path.realpath(folder) for folder in (cwd, *(command.folder for command in commands))]
    named = dict.fromkeys(path for c in commands for path in source.named_files(Path(c.folder), c.words))
    script = next((path for path in named if source.is_code(str(path))), None)
    programs = (_program_text(word, search_path) for word in {command.words[0] for command in commands})
    words = b"\n".join([*(os.fsencode(" ".join(command.words)) for command in commands), *programs])
    root = source.project_root(script, folders[1])
    root = root or next((source.library_root(f) for f in importable if _is_imported(f, [words])), None)
    if root is None and not named:
        return None
    return _take(root or folders[1], folders, [*map(str, named)], list(importable), words)


def take_again(code: Code) -> Snapshot:
    """The same project, as it is now."""
    folders, named, libraries = ([*map(code.path, names)] for names in (code.folders, code.named, code.libraries))
    libraries = [folder for folder in libraries if os.path.isdir(folder)]
    modules = (name.removesuffix(".py") for folder in libraries for name in os.listdir(folder))
    words = os.fsencode("\n".join(f"import {module}" for module in modules))
    return _take(code.root, folders, named, libraries, words)
