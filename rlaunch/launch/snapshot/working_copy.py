"""The copy of a project in which frozen code runs.

It stands under a base folder at the project's own absolute path, so that `..` and links keep their meaning. It holds
the snapshot's files, and a link to everything else. What a run makes there gets a hard link in the user's folder, and
what appears in the user's folder gets one in the copy. Runs of the same code share one copy, as they would share the
folder, and the last to end removes it.
"""

import itertools
import os
import re
import shutil
import stat
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from rlaunch.common.errors import TryLater
from rlaunch.launch.snapshot import listing
from rlaunch.launch.snapshot.listing import is_within
from rlaunch.launch.snapshot.record import Code, Snapshot, digest_of, hash_of
from rlaunch.runs import private
from rlaunch.runs.files import Record, replacing, wait_for_lock
from rlaunch.runs.records import Process
from rlaunch.runs.rundir import RunDir

BESIDE_PROJECT = ".rlaunch-copies"
# A small folder is made anew and its files are linked, since `find`, `tar` and `rmtree` treat a link to it otherwise.
SMALL_FOLDER_ENTRIES = 200
SMALL_FOLDERS_ENTRIES = 5000
# Of a folder with more, such as /home on a cluster, only the project's parent has its entries linked.
MAX_ANCESTOR_ENTRIES = 2000
MAX_HARD_LINK_BYTES = 16 * 2**20  # a backup of the home would copy whatever has a hard link there
LOCK_SECONDS = 300
_NEVER_LINKED = ("__pycache__", BESIDE_PROJECT)
_NOT_LED = ("HOME", "OLDPWD", "UV_PROJECT", "RLAUNCH_HOME")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=:,;&|@"'(\[])/[^\s=:,;&|"'()\[\]]+""")


class Entry(Struct, frozen=True, array_like=True):
    """One name as it was last seen, on each side. 0 means that it was missing."""

    in_copy: int = 0
    in_folder: int = 0
    is_new: bool = False  # a run made it, so a run may remove it from the user's folder
    link: int = 0  # the symbolic link that stands for it in the copy, which a run may rename
    renamed: str = ""  # its name in the user's folder, if another file had taken its own


class Frozen(Struct, frozen=True, array_like=True):
    stamp: tuple[int, int, int]
    hash: str | None  # of what the user's folder held
    is_edited: bool = False  # by a run


class State(Struct):
    """All paths are those of the user's folder."""

    root: str
    roots: list[str]
    frozen: dict[str, Frozen]
    folders: dict[str, dict[str, Entry]]
    left_out: set[str] | None  # if given, other source files are newer than the snapshot, and are kept from the run
    runs: list[str] = []
    format: int = 1


def _identity(path: str) -> int:
    """The inode and the type, since a new file may be given the inode of a link that has just gone."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return 0
    return found.st_ino << 16 | stat.S_IFMT(found.st_mode)


def _is_folder(identity: int) -> bool:
    return stat.S_ISDIR(identity & 0xFFFF)


def _stamp(path: str) -> tuple[int, int, int]:
    try:
        found = os.lstat(path)
    except OSError:
        return 0, 0, 0
    return found.st_ino, found.st_mtime_ns, found.st_size


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _points_at(link: str, target: str) -> bool:
    return os.path.islink(link) and os.readlink(link) == target


def _link(source: str, path: str, *, hard: bool, over: bool) -> None:
    """A hard link if it is wanted and the file system allows one, or else a symbolic one."""
    draft = os.path.join(os.path.dirname(path), f".rlaunch-{os.urandom(4).hex()}") if over else path
    if hard:
        with suppress(OSError):
            os.link(source, draft, follow_symlinks=False)
            source = ""
    if source:
        os.symlink(source, draft)
    if over:
        os.replace(draft, path)


def free_name(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return next(one for n in itertools.count(2) if not os.path.lexists(one := f"{stem}.{n}{suffix}"))


def _small_tree(top: str) -> list[str]:
    """The folders under `top`, with one item for each entry, or nothing if it is too large to link file by file."""
    found: list[str] = []
    for folder, folders, names in os.walk(top):
        found += [folder] * (1 + len(names))
        if len(found) + len(folders) > SMALL_FOLDER_ENTRIES or {*listing.FOREIGN_MARKS, ".git"} & {*names, *folders}:
            return []
        folders[:] = [name for name in folders if name not in _NEVER_LINKED]
    return found


class WorkingCopy:
    def __init__(self, base: str) -> None:
        self.base = base
        self._record = Record(Path(f"{base}.json"), State)
        self._seen: dict[str, tuple[int, int] | None] = {}  # when each folder had last changed, on both sides
        self._removed: set[str] = set()
        self._state: State | None = None
        self._stamp = (0, 0, 0)  # of the record that `_state` was read from

    def _locked(self, patience: float) -> IO[bytes]:
        refusal = TryLater(f"Another process holds {self.base}.lock. Try again when it has ended.")
        return wait_for_lock(Path(f"{self.base}.lock"), patience, refusal)

    # Keeping the two sides alike

    def _changed_at(self, folder: str) -> tuple[int, int]:
        return _stamp(self.base + folder)[1], _stamp(os.path.join(folder, "."))[1]

    def sync(self) -> None:
        """Cheap while nothing has changed. It leaves the work to another run that is at it."""
        if self._seen and all(self._changed_at(folder) == times for folder, times in self._seen.items()):
            return
        with suppress(TryLater), self._locked(0 if self._seen else LOCK_SECONDS):
            if self._state is None or self._stamp != _stamp(str(self._record.path)):  # another run has been at it
                self._state = self._record.read()
            if state := self._state:
                before = {folder: dict(entries) for folder, entries in state.folders.items()}
                self._sync(state)
                if state.folders != before:
                    self._record.write(state)
            self._stamp = _stamp(str(self._record.path))

    def _sync(self, state: State, is_last_chance: bool = False) -> list[str]:
        """Returns the paths that could not be given a place in the user's folder."""
        failed, done, removed = list[str](), set[str](), set[str]()
        while folders := sorted(state.folders.keys() - done):
            for folder in folders:
                done.add(folder)
                times = self._changed_at(folder)
                if folder not in state.folders or (self._seen.get(folder) == times and not is_last_chance):
                    continue
                # A second change within the file system's tick would leave the time as it is.
                self._seen[folder] = times if max(times) < time.time_ns() - 2e9 else None
                for name in self._names_to_sync(state, folder):
                    path = os.path.join(folder, name)
                    try:
                        if not self._sync_entry(state, folder, name, is_last_chance or path in self._removed):
                            removed.add(path)
                            self._seen[folder] = None
                    except OSError:
                        failed.append(path)
                        self._seen[folder] = None
        self._removed, self._seen = removed, {folder: self._seen.get(folder) for folder in state.folders}
        return failed

    def _names_to_sync(self, state: State, folder: str) -> list[str]:
        theirs = _names(folder)
        is_near = any(is_within(folder, root) or folder == os.path.dirname(root) for root in state.roots)
        if len(theirs) > MAX_ANCESTOR_ENTRIES and not is_near:
            theirs = []
        names = {*_names(self.base + folder), *theirs, *state.folders[folder]}.difference(_NEVER_LINKED)
        paths = {name: path for name in names if (path := os.path.join(folder, name)) not in state.frozen}
        # A link that was renamed comes before the new file that has taken its name.
        return sorted(paths, key=lambda name: not os.path.islink(self.base + paths[name]))

    def _sync_entry(self, state: State, folder: str, name: str, may_remove: bool) -> bool:
        """Carry a change on one side over to the other. False if a removal has to be seen once more."""
        known, path = state.folders[folder], os.path.join(folder, name)
        was = known.get(name, Entry())
        copy, real = self.base + path, os.path.join(folder, was.renamed or name)
        now = replace(was, in_copy=_identity(copy), in_folder=_identity(real))
        run_changed, user_changed = now.in_copy != was.in_copy, now.in_folder != was.in_folder
        if _is_folder(now.in_copy):
            if run_changed and not os.path.isdir(real):
                os.makedirs(real)
                now = replace(now, in_folder=_identity(real), is_new=True)
            state.folders.setdefault(path, {})
        elif now.in_copy and run_changed:
            now = self._publish(state, copy, real, now, is_taken=user_changed or _is_folder(now.in_folder))
        elif user_changed and now.in_folder:
            now = self._bring(state, path, real, now)
        elif user_changed and now.in_copy:
            if stat.S_ISLNK(was.in_folder & 0xFFFF) and not os.path.islink(copy):  # the copy has the only file
                now = self._publish(state, copy, real, now, is_taken=False)
            else:
                os.unlink(copy)
                now = Entry()
        elif run_changed and (was.is_new or path in state.folders):
            # It may be the whole copy that someone is deleting, and then its code will have gone by the next time.
            if not may_remove or not any(os.path.lexists(self.base + one) for one in state.frozen):
                return False
            self._remove(state, real, was)
            now = Entry(0, _identity(real))
        if now.in_copy or now.in_folder:
            known[name] = now
        else:
            known.pop(name, None)
        return True

    def _remove(self, state: State, real: str, entry: Entry) -> None:
        """Only what a run made. A file that the user had stays, and the run no longer sees it."""
        for name, inner in state.folders.pop(real, {}).items():
            self._remove(state, os.path.join(real, inner.renamed or name), inner)
        if entry.is_new and _identity(real) == entry.in_folder:
            with suppress(OSError):
                os.rmdir(real) if _is_folder(entry.in_folder) else os.unlink(real)

    def _publish(self, state: State, copy: str, real: str, now: Entry, is_taken: bool) -> Entry:
        """A run has made or replaced this file."""
        if now.in_copy == now.in_folder or _points_at(copy, real) or _points_at(real, copy):
            return now
        target = os.readlink(copy) if os.path.islink(copy) else None
        if now.in_folder and is_taken:
            real = free_name(real)
            now = replace(now, in_folder=0, renamed=os.path.basename(real))
        os.makedirs(os.path.dirname(real), exist_ok=True)
        if target is None:
            _link(copy, real, hard=True, over=bool(now.in_folder))
        elif state.folders.get(os.path.dirname(target), {}).get(os.path.basename(target), Entry()).link == now.in_copy:
            os.replace(target, real)
            del state.folders[os.path.dirname(target)][os.path.basename(target)]
            _link(real, copy, hard=False, over=True)
            return Entry(_identity(copy), _identity(real), link=_identity(copy), renamed=now.renamed)
        else:
            _link(target.removeprefix(self.base), real, hard=False, over=bool(now.in_folder))
        return replace(now, in_folder=_identity(real), is_new=now.is_new or not now.in_folder)

    def _bring(self, state: State, path: str, real: str, now: Entry) -> Entry:
        """This has appeared in the user's folder, or has been replaced there."""
        copy = self.base + path
        if (
            _points_at(copy, real)
            or now.in_copy == now.in_folder
            or (not now.in_copy and _is_later_source(state, path))
        ):
            return replace(now, is_new=False)
        is_small = stat.S_ISREG(now.in_folder & 0xFFFF) and os.path.getsize(real) <= MAX_HARD_LINK_BYTES
        is_plain = is_small and not listing.may_be_secret(real)
        _link(real, copy, hard=is_plain and any(is_within(real, root) for root in state.roots), over=bool(now.in_copy))
        identity = _identity(copy)
        return Entry(identity, now.in_folder, link=identity * os.path.islink(copy), renamed=now.renamed)

    # Its beginning and its end

    def _make(self, snapshot: Snapshot, hides_later_source: bool) -> State:
        code, base = snapshot.code, self.base
        shutil.rmtree(base, ignore_errors=True)
        snapshot.unpack(base)
        frozen = {
            code.path(n): Frozen(_stamp(base + code.path(n)), code.hashes.get(n))
            for n in (*snapshot.names, *code.links)
        }
        roots, room = [*map(code.path, code.roots)], SMALL_FOLDERS_ENTRIES
        folders = [folder.removeprefix(base) or "/" for folder, _, _ in os.walk(base)]
        inside = [folder for folder in folders if any(is_within(folder, root) for root in roots)]
        for path in (os.path.join(folder, name) for folder in inside for name in _names(folder) if name[0] != "."):
            is_candidate = _is_folder(_identity(path)) and os.path.basename(path) not in _NEVER_LINKED
            if is_candidate and not os.path.lexists(base + path) and not is_within(base, path):
                tree = _small_tree(path) if os.stat(path).st_dev == os.stat(base).st_dev else []
                if len(tree) <= room and not (tree and hides_later_source and f"{path}.py" in frozen):
                    room -= len(tree)
                    for folder in dict.fromkeys(tree):
                        os.mkdir(base + folder)
        left_out = {*map(code.path, code.left_out)} if hides_later_source and code.left_out is not None else None
        return State(code.root, roots, frozen, {"/": {}}, left_out)

    def _is_as_frozen(self, state: State) -> bool:
        return all(not one.is_edited and _stamp(self.base + path) == one.stamp for path, one in state.frozen.items())

    def _write_back(self, state: State, run: RunDir) -> None:
        """A frozen file that a run has changed replaces the user's, unless the user has changed that too."""
        for path, frozen in state.frozen.items():
            copy = self.base + path
            if (stamp := _stamp(copy)) == frozen.stamp:
                continue
            written = hash_of(copy) if frozen.hash else None
            if written not in (None, frozen.hash, hash_of(path)):
                if hash_of(path) == frozen.hash and os.access(os.path.dirname(path), os.W_OK):
                    with replacing(Path(path)) as file:
                        file.write(Path(copy).read_bytes())
                    shutil.copymode(copy, path)
                else:
                    self._rescue(state, path, run)
                    written = None
            state.frozen[path] = Frozen(stamp, written or frozen.hash, True)

    def _rescue(self, state: State, path: str, run: RunDir) -> None:
        copy = self.base + path
        place = run.code / "written" / path.removeprefix(state.root + "/").lstrip("/")
        if os.path.exists(copy) and not os.path.islink(copy):
            place.parent.mkdir(parents=True, exist_ok=True)
            place = Path(free_name(str(place))) if place.exists() else place
            shutil.copytree(copy, place, symlinks=True) if os.path.isdir(copy) else shutil.copy2(copy, place)
            with run.keeper_log.open("a") as log:
                print(f"The run wrote {path}, which could not be put there. It is kept as {place}.", file=log)

    def _remove_copy(self, state: State, run: RunDir) -> None:
        for path in self._sync(state, is_last_chance=True):
            self._rescue(state, path, run)
        for folder, entries in state.folders.items():  # on another file system, the user's folder has only had links
            for name, entry in entries.items():
                copy, real = self.base + os.path.join(folder, name), os.path.join(folder, entry.renamed or name)
                if _points_at(real, copy) and os.path.isfile(copy):
                    os.replace(shutil.copy2(copy, free_name(os.path.join(folder, f".{name}"))), real)
                elif _points_at(real, copy):
                    os.unlink(real)
        self._record.remove()
        shutil.rmtree(self.base, ignore_errors=True)
        with suppress(OSError):  # so that the paths which the runs printed or stored still lead to their files
            os.makedirs(os.path.dirname(self.base + state.root))
            os.symlink(state.root, self.base + state.root)

    def join(self, run: RunDir, snapshot: Snapshot, hides_later_source: bool) -> bool:
        """False if runs that are still going have changed its code."""
        with self._locked(LOCK_SECONDS):
            if (state := self._record.read()) and not self._is_as_frozen(state):
                if _others(state, run):
                    return False
                self._write_back(state, run)
                self._remove_copy(state, run)
                state = None
            state = state or self._make(snapshot, hides_later_source)
            state.runs = [*_others(state, run), str(run.path)]
            self._sync(state)
            self._record.write(state)
        return True

    def leave(self, run: RunDir) -> None:
        with self._locked(LOCK_SECONDS):
            if (state := self._record.read()) is None:
                return
            self._write_back(state, run)
            if others := _others(state, run):
                self._sync(state, is_last_chance=True)
                self._record.write(replace(state, runs=others))
            else:
                self._remove_copy(state, run)


def _others(state: State, run: RunDir) -> list[str]:
    return [path for path in state.runs if path != str(run.path) and RunDir(Path(path)).unended_mark.exists()]


def _is_later_source(state: State, path: str) -> bool:
    """A module or a part of the configuration that was not there when the code was frozen."""
    if state.left_out is None or path in state.left_out:
        return False
    if f"{path}.py" in state.frozen:
        return os.path.exists(os.path.join(path, "__init__.py"))
    folder = os.path.dirname(path)
    is_part = path.endswith(listing.SETTINGS_SUFFIXES) and listing.CONFIGURATION.search(
        os.path.relpath(folder, state.root)
    )
    if not (is_part or path.endswith(listing.CODE_SUFFIXES)) or not any(is_within(path, root) for root in state.roots):
        return False
    return any(os.path.dirname(other) == folder for other in state.frozen)


def _parent_of_copies(root: str) -> str:
    """On the project's file system if that can be, since hard links need it and its output belongs there."""
    in_home, beside = os.path.realpath(private.private_folder() / "copies"), os.path.dirname(root)
    with suppress(OSError):
        if os.stat(private.private_folder()).st_dev != os.stat(root).st_dev == os.stat(beside).st_dev:
            os.makedirs(folder := os.path.join(beside, BESIDE_PROJECT), mode=0o700, exist_ok=True)
            if os.lstat(folder).st_uid == os.getuid():
                return folder
    os.makedirs(in_home, exist_ok=True)
    return in_home


def enter(run: RunDir, snapshot: Snapshot, hides_later_source: bool = True) -> str:
    """The base of a copy in which `run` finds this code."""
    code = snapshot.code
    key = digest_of([str(private.home()), code.root, code.digest, code.executable, code.folders, hides_later_source])
    bases = (os.path.join(_parent_of_copies(code.root), f"{key}-{number}") for number in itertools.count(1))
    return next(base for base in bases if WorkingCopy(base).join(run, snapshot, hides_later_source))


def leave(run: RunDir) -> None:
    """Once its processes have ended: put all that they wrote into the user's folder. It may be called again."""
    manifest = run.manifest_file.read()
    base = manifest.working_copy if manifest and private.is_owner(run.path) else None
    if base and os.path.exists(f"{base}.json"):
        WorkingCopy(base).leave(run)


def into_copy(processes: list[Process], code: Code, base: str) -> list[Process]:
    """The processes with their folders, and every absolute path to frozen code, led into the copy."""
    roots, starts = [*map(code.path, code.roots)], {*map(code.path, code.folders)}
    frozen = {*map(code.path, code.hashes)}
    parents = {str(parent) for folder in {*map(os.path.dirname, frozen)} for parent in Path(folder, "_").parents}
    frozen |= {folder for folder in parents if any(is_within(folder, root) for root in roots)}

    def lead_path(text: str) -> str:
        if text.startswith("/") and (real := os.path.realpath(text)) in frozen:
            return base + real + "/" * text.endswith("/")
        return text

    @cache
    def lead(text: str) -> str:
        whole = lead_path(text)
        return whole if whole != text else _ABSOLUTE_PATH.sub(lambda match: lead_path(match[0]), text)

    def lead_process(process: Process) -> Process:
        env = {name: value if name in _NOT_LED else lead(value) for name, value in process.env.items()}
        known = env.get("PYTHONPATH", "").split(os.pathsep)
        if libraries := [path for name in code.libraries if (path := base + code.path(name)) not in known]:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*known, *libraries]))
        cwd = os.path.realpath(process.cwd)
        if cwd in starts or (any(is_within(cwd, root) for root in roots) and os.path.isdir(base + cwd)):
            # Left to find the project in the copy, uv would install that into the user's environment.
            if project := listing.folder_with(["pyproject.toml"], cwd):
                env.setdefault("UV_PROJECT", project)
            env["PWD"] = cwd = base + cwd
        return replace(process, argv=[*map(lead, process.argv)], env=env, cwd=cwd)

    return [lead_process(process) for process in processes]


def out_of_copy(process: Process, base: str) -> Process:
    argv, env = (
        [word.replace(base, "") for word in process.argv],
        {k: v.replace(base, "") for k, v in process.env.items()},
    )
    return replace(process, argv=argv, env=env, cwd=process.cwd.removeprefix(base))
