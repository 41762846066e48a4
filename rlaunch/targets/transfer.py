"""Sending the user's code and profile to a host, and fetching a run's results from it."""

import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace
from yaml import ScalarNode

from rlaunch.common.errors import RunError, UserError, some
from rlaunch.config import document, load, placeholders
from rlaunch.config.binding import fold
from rlaunch.config.notify import NotifySettings
from rlaunch.config.schema import Profile
from rlaunch.launch.plan import snapshot_of, workload_of
from rlaunch.launch.snapshot.listing import tracked_files
from rlaunch.launch.snapshot.record import Code, Snapshot, digest_of, hash_of
from rlaunch.runs import home
from rlaunch.runs.files import Record
from rlaunch.runs.records import Outcome
from rlaunch.runs.rundir import RunDir
from rlaunch.runs.status import RunStatus
from rlaunch.targets.hosts import Host, Tell, locked
from rlaunch.targets.requests import Call, Find, Prepare, Prepared

MAX_FILE_BYTES = 32 * 2**20
MAX_TOTAL_BYTES = 256 * 2**20
# Files that travel in neither direction.
_SECRET_NAMES = (".env", ".env.*", ".envrc", ".netrc", "id_rsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key")
# These name processes and folders that mean nothing here.
_HOSTS_OWN = ("/.private", "/.unended", "/.lock", "/state", "/job.json", "/job.sh", ".*.draft")
_SECRETS_IN_RUN = ("/private", "/.environ.json", "/.notify", "/.before-resume*")
_HEAVY = ("*.pt", "*.pth", "*.ckpt", "*.zip", "*.pkl", "*.safetensors", "/checkpoints", "/traces", "/tb/clips")

T = TypeVar("T")


class Parcel(Struct, frozen=True):
    """A copy of the code in `folder`, which no later edit changes. `cwd` is the caller's place in it."""

    folder: str
    digest: str
    cwd: str


class Source(Struct, frozen=True):
    """What a parcel was made from, so that the same can be sent again with today's code."""

    cwd: str
    profiles: list[Profile]
    code: str | None = None  # the digest that it had then
    format: int = 1

    def is_edited(self) -> bool:
        snapshot = _snapshot(self.profiles, self.cwd)
        return snapshot is not None and snapshot.code.digest != self.code


def _source_record(digest: str) -> Record[Source]:
    return Record(home.private_folder() / "sent" / f"{home.tidy_name(digest)}.json", Source, private=True)


def _without_secrets(profile: Profile) -> Profile:
    """Of the variables, only PYTHONPATH has a say in which code is sent."""

    def search_path(environ: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in environ.items() if name == "PYTHONPATH"}

    processes = {name: replace(one, environ=search_path(one.environ)) for name, one in profile.processes.items()}
    return replace(profile, environ=search_path(profile.environ), processes=processes, notify=NotifySettings())


def source_of(digests: Sequence[str]) -> Source:
    """By this machine's own records, since a host must not choose the files that it is sent."""
    sources = [*filter(None, (_source_record(digest).read() for digest in digests))]
    if len(sources) < len(digests):
        raise UserError("--latest-code: it is not known which folder that code came from. Start it anew with --host.")
    if len(folders := sorted({source.cwd for source in sources})) > 1:
        raise UserError(f"--latest-code: these runs came from {some(folders)}. Name those of one folder at a time.")
    if not os.path.isdir(folders[0]):
        raise UserError(f"{folders[0]}, where that code came from, is gone. Leave out --latest-code.")
    return Source(folders[0], [profile for source in sources for profile in source.profiles], sources[0].code)


def _named_by(profile: Profile, cwd: Path) -> Iterator[Path]:
    """The files that its commands give a relative path to."""
    values = {f"vars.{name}": value for name, value in profile.vars.items()}
    folders = {process.cwd or profile.cwd or "." for process in profile.processes.values()}
    for word in workload_of(profile).code_words():
        word = placeholders.fill(word, values)
        for part in {word, *re.split(r"""[\s=;&|"'()]+""", word)}:
            for path in (os.path.join(folder, part) for folder in folders):
                if not path.startswith(("/", "~")) and os.path.isfile(cwd / path):
                    yield Path(os.path.normpath(cwd / path))


def _absolute_paths(profile: Profile, code: Code | None) -> list[str]:
    """Those by which the profile names the code that is sent."""
    folders = (process.cwd or profile.cwd or "" for process in profile.processes.values())
    words = dict.fromkeys((*folders, *workload_of(profile).code_words()))
    absolute = (word for word in words if word.startswith("/") and os.path.exists(word))
    return [word for word in absolute if code and Path(os.path.realpath(word)).is_relative_to(code.root)]


def _may_be_secret(path: Path) -> bool:
    return any(map(path.match, _SECRET_NAMES))


def _within_limits(paths: list[Path], tell: Tell) -> Iterator[Path]:
    room, left_out = MAX_TOTAL_BYTES, []
    for path in dict.fromkeys(paths):
        if os.path.isfile(path) and not _may_be_secret(path):
            if (size := path.stat().st_size) > min(MAX_FILE_BYTES, room):
                left_out.append(path)
            else:
                room -= size
                yield path
    if left_out:
        tell(
            f"Not sent, to stay within {MAX_FILE_BYTES >> 20} MiB a file and {MAX_TOTAL_BYTES >> 20} MiB in all: "
            f"{some([*map(str, left_out)], 3)}. Copy large data to the host yourself, and name it by its path there."
        )


def _snapshot(profiles: Sequence[Profile], cwd: str) -> Snapshot | None:
    """The interpreters that they name are the host's. This shell's knows which libraries are the user's own."""

    def with_own_python(profile: Profile) -> Profile:
        processes = {name: replace(process, python=None) for name, process in profile.processes.items()}
        return replace(profile, python=None, processes=processes)

    return snapshot_of([*map(with_own_python, profiles)], cwd, os.environ)


def _copy_link(link: Path, place: Callable[[Path], Path], top: Path, tell: Tell) -> None:
    """A link to a folder. One that leads to data which is not sent leads to the same path on the host."""
    target = Path(os.path.realpath(link))
    is_sent = target.is_relative_to(top) and place(target).exists()
    place(link).parent.mkdir(parents=True, exist_ok=True)
    place(link).symlink_to(os.path.relpath(place(target), place(link).parent) if is_sent else target)
    if not is_sent:
        tell(f"{link.name} is a link to {target}, which is not sent. On the host it leads to that same path.")


def pack(profiles: Sequence[Profile], cwd: str, into: Path, tell: Tell) -> Parcel:
    """The code that a run records, the files that its commands name, and whatever else git tracks."""
    here = Path(os.path.realpath(cwd))
    snapshot = _snapshot(profiles, str(here))
    code = snapshot.code if snapshot else None
    by_files = {tuple(_named_by(profile, here)): profile for profile in profiles}
    named = list(dict.fromkeys(path for files in by_files for path in files))
    roots = [Path(code.path(root)) for root in code.roots] if code else []
    tracked = [root / name for root in roots for name in tracked_files(root)]
    for path in filter(_may_be_secret, named):
        tell(f"{path.name} may hold secrets, so it is not sent. Name the variables in send_environ instead.")
    for word in _absolute_paths(profiles[0], code):
        tell(f"{word} is an absolute path, so it means the host's own. A relative one means the copy that is sent.")
    paths = list(_within_limits([*named, *tracked], tell))
    code_top = Path(snapshot.top) if snapshot else here
    top = Path(os.path.commonpath([here, code_top, *roots, *(path.parent for path in paths)]))

    def place(path: Path) -> Path:
        return into / path.relative_to(top)

    place(here).mkdir(parents=True, exist_ok=True)
    if snapshot:
        snapshot.export(place(code_top))
        for problem in snapshot.code.problems:
            tell(f"{problem}.")
    for path in paths:
        if not os.path.lexists(place(path)):
            place(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, place(path))
    for path in tracked:
        if path.is_symlink() and not path.is_file() and not os.path.lexists(place(path)):
            _copy_link(path, place, top, tell)
    entries = sorted(Path(folder, name) for folder, folders, names in os.walk(into) for name in (*folders, *names))
    digest = digest_of((str(path.relative_to(into)), _content(path)) for path in entries)
    (record := _source_record(digest)).path.parent.mkdir(parents=True, exist_ok=True)
    record.write(Source(str(here), [*map(_without_secrets, by_files.values())], code.digest if code else None))
    return Parcel(str(into), digest, str(here.relative_to(top)))


def _content(path: Path) -> object:
    return os.readlink(path) if path.is_symlink() else (hash_of(path), os.access(path, os.X_OK))


def _parent_reference(path: Path) -> ScalarNode | None:
    entries = ((key, value) for key, value in document.read_mapping(path).value if isinstance(key, ScalarNode))
    parent = next((value for key, value in entries if fold(key.value) == "extend"), None)
    return parent if isinstance(parent, ScalarNode) and not document.is_null(parent) else None


def is_shipped(path: Path) -> bool:
    return os.path.samefile(path.parent, load.SHIPPED)


def profile_files(path: Path) -> dict[str, str]:
    """A profile that has loaded, and those that it extends, made to find each other in one folder."""
    files, name = dict[str, str](), path.name
    while not is_shipped(path):
        lines = document.read_limited(path).splitlines(keepends=True)
        if (reference := _parent_reference(path)) is None:
            return files | {name: os.fsdecode(b"".join(lines))}
        parent = load.locate(reference.value, extending=path)
        parent_name = parent.stem if is_shipped(parent) else f"extended-{len(files) + 1}.yaml"
        # In place, so that the lines keep their numbers.
        row, column, old = reference.start_mark.line, reference.start_mark.column, reference.value.encode()
        if old not in b"".join(lines[row : row + 1])[column:]:
            raise UserError(f"{document.where(reference)}: to send it, write `extend` on one line of a UTF-8 file.")
        lines[row] = lines[row][:column] + lines[row][column:].replace(old, parent_name.encode(), 1)
        files[name] = os.fsdecode(b"".join(lines))
        path, name = parent, parent_name
    return files


def deliver(
    host: Host, parcel: Parcel, call: Call | None = None, parameter: str = "", profile: Path | None = None
) -> Prepared:
    """`profile` is the file that the call's `parameter` names."""
    files = profile_files(profile) if profile else {}
    request = Prepare(digest=parcel.digest, cwd=parcel.cwd, profiles=files, parameter=parameter, call=call)
    prepared = host.ask(request, Prepared)
    if any(Path(parcel.folder).iterdir()):
        earlier = [f"--copy-dest=../{prepared.earlier}"] if (prepared.earlier or "").isalnum() else []
        host.connection.send(Path(parcel.folder), prepared.folder, *earlier)
    return prepared


def _set_aside(copy: RunDir) -> None:
    later = (copy.path.with_name(f"{copy.path.name}.{number}") for number in itertools.count(1))
    copy.path.rename(next(path for path in later if not path.exists()))


def copy_run(host: Host, status: RunStatus, copy: RunDir, weights: bool) -> None:
    """Links are left out, since they could lead anywhere on this machine."""
    left = (*_SECRET_NAMES, *_SECRETS_IN_RUN, *_HOSTS_OWN, *(() if weights else _HEAVY))
    with locked(copy.path.with_name(f".{copy.path.name}.lock")):  # only another fetch of this very run waits for it
        before = copy.manifest_file.read()
        if before and before.launches[0].time != status.started:  # its name has been given to another run there
            _set_aside(copy)
        copy.path.mkdir(exist_ok=True)
        options = [f"--exclude={pattern}" for pattern in left]
        host.connection.receive(status.dir, copy.path, "--delete-after", "--delay-updates", *options)
        if not status.has_ended:  # it may have ended during the copy, and then its curve is older than its outcome
            copy.outcome.write(Outcome("stopped", f"it was fetched while {status.state} on {host.name}", time.time()))
        elif copy.outcome.read() is None:  # or the copy, which has no processes, would say nothing of its end
            copy.end("failed" if status.state == "failed" else "stopped", status.reason or "")


def fetch(host: Host, name: str, weights: bool) -> list[RunDir]:
    """One run, or a sweep's. The copies are not trusted to run code."""
    copies = []
    for status in host.ask(Find(name), list[RunStatus]):
        if not home.is_valid_name(status.name):
            raise RunError(f"Give the name of the run in {status.dir}, as `rlaunch status --host {host.name}` has it.")
        if status.state != "queued":
            copies.append(home.fetched_run(host.name, status.name))
            copy_run(host, status, copies[-1], weights)
    if not copies:
        raise RunError(f"{name} has not started yet on {host.name}, so there is nothing to fetch.")
    return copies
