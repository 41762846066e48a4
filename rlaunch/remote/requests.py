"""What one rlaunch asks of another. Each request is one `ssh` command, with JSON on its standard input and output."""

import json
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from rlaunch.config.schema import Profile
from rlaunch.runs.status import RunStatus

# Raised when a request changes so that an older rlaunch would misread it. A new field with a default does not.
REQUEST_FORMAT = 1
COMMAND = "over-ssh"
ANSWER_MARK = "\nrlaunch-answer "  # JSON holds no line break, so no run's text can pass for it

T = TypeVar("T")


def encode(value: object) -> str:
    # Unlike msgspec's encoder, json keeps NaN, and the undecodable bytes that paths and variables may hold.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


class Request(Struct, tag=True, kw_only=True):
    format: int = REQUEST_FORMAT
    origin: str = ""  # tells the asking home from others that use the same host


class Answer(Struct):
    value: Any = None
    error: str | None = None
    exit_status: int = 0


class Command(Request):
    """A command line to carry out, on ssh's own input and output. `values` replace those that it parses to."""

    argv: list[str]
    values: dict[str, Any] = {}
    cwd: str | None = None
    environ: dict[str, str] = {}
    outlives_link: bool = False  # it changes runs, and is not to be cut short when the caller goes away


class StoredCommand(Request):
    """A `Command` that `Prepare` left on the host, because it may hold secrets and `ps` shows command lines."""

    name: str


class Prepare(Request):
    """Make a folder for the code with this digest, and keep the rest in private files."""

    digest: str | None = None
    cwd: str = "."  # within that folder
    profiles: dict[str, str] = {}  # by file name. The first is the command's own, and the rest are what it extends
    parameter: str = ""  # of the command, which names the profile
    command: Command | None = None


class Prepared(Struct):
    folder: str
    cwd: str
    earlier: str | None  # the name of the last such folder, whose files need not be sent again
    command: StoredCommand | None


class Survey(Request):
    """The runs that the origin started, and those in `names`."""

    names: list[str] = []


class Surveyed(Struct):
    runs: list[RunStatus]
    sweeps: list[str]


class Find(Request):
    """The status of the run with this name, or of each of a sweep's runs."""

    name: str


class VariablesOf(Request):
    """The `send_environ` of the run or sweep that would be continued."""

    name: str | None


class StopAll(Request):
    """The runs and sweeps that the origin started, and the runs in `names`."""

    names: list[str] = []


class Describe(Request):
    pass


class Description(Struct):
    version: str
    source: str  # a digest, since two copies of one version may differ
    python: str
    python_version: str
    has_rsync: bool


class Job(Struct, frozen=True):
    """One run of a sweep. A host makes at most one run for a `ticket`, however often it is asked."""

    ticket: str
    name: str
    command: list[str]
    profile: Profile
    profile_name: str
    cwd: str
    mode: str
    log_dir: str | None
    labels: list[str]
    environ: dict[str, str]
    resumes: str | None = None  # the id of the launch that ended unfinished


class Watch(Request):
    """Wait up to `seconds` until the run of one of these tickets ends, or there is room for `offer`."""

    tickets: list[str]
    offer: Job | None = None
    seconds: float = 0
    stops: dict[str, str] = {}  # the reason, by ticket


class Seen(Struct):
    """Without a status, the run was removed or never made."""

    status: RunStatus | None = None
    launch: str | None = None
    was_made: bool = True


class Watched(Struct):
    runs: dict[str, Seen]
    has_room: bool = False
    refusal: str | None = None  # why the offer can never run there


class StartJob(Request):
    job: Job


class StopJobs(Request):
    """A ticket that has no run yet never gets one."""

    tickets: list[str]


AnyRequest = (
    Command | StoredCommand | Prepare | Survey | Find | VariablesOf | StopAll | Describe | Watch | StartJob | StopJobs
)
