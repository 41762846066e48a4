"""What one rlaunch asks of another. Each request is one `ssh` command, with JSON on its standard input and output."""

import json
import os
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from rlaunch.runs.status import RunStatus
from rlaunch.targets.target import Job, Report

# Raised when a request changes so that another rlaunch would misread it. A new field with a default does not.
REQUEST_FORMAT = 2
COMMAND = "over-ssh"
ANSWER_MARK = "\nrlaunch-answer "  # JSON holds no line break, so no run's text can pass for it

T = TypeVar("T")


def encode(value: object) -> str:
    # Unlike msgspec's encoder, json keeps NaN, and the undecodable bytes that paths and variables may hold.
    return json.dumps(msgspec.to_builtins(value, enc_hook=os.fspath), separators=(",", ":"))


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


class Request(Struct, tag=True, kw_only=True):
    format: int = REQUEST_FORMAT
    origin: str = ""  # tells the asking home from others that use the same host


class Answer(Struct):
    value: Any = None
    error: str | None = None
    exit_status: int = 0
    may_pass: bool = False  # as a full disk or a busy Slurm does


class Describe(Request):
    pass


class Description(Struct):
    version: str
    source: str  # a digest, since two copies of one version may differ
    python: str
    python_version: str
    has_rsync: bool


# Commands


class Call(Request):
    """One of rlaunch's commands, on ssh's own input and output. The host gives each argument its parameter's type."""

    command: str
    arguments: dict[str, Any]
    typed: list[str] = []  # the command line, for the record of a run that it starts
    cwd: str | None = None
    environ: dict[str, str] = {}
    outlives_link: bool = False  # it changes runs, and is not to be cut short when the caller goes away


class StoredCall(Request):
    """A `Call` that `Prepare` left on the host, because it may hold secrets and `ps` shows command lines."""

    name: str


class Prepare(Request):
    """Make a folder for the code with this digest, and keep the rest in private files."""

    digest: str | None = None
    cwd: str = "."  # within that folder
    profiles: dict[str, str] = {}  # by file name. The first is the call's own, and the rest are what it extends
    parameter: str = ""  # of the call, which names the profile
    call: Call | None = None


class Prepared(Struct):
    folder: str
    cwd: str
    earlier: str | None  # the name of the last such folder, whose files need not be sent again
    call: StoredCall | None


# Runs


class ListRuns(Request):
    """The runs that the origin started, and those in `names`."""

    names: list[str] = []


class Listed(Struct):
    runs: list[RunStatus]
    sweeps: list[str]


class Find(Request):
    """The status of the run with this name, or of each of a sweep's runs."""

    name: str


class InputsOf(Request):
    """What was sent for the runs or sweeps that would be continued or run again."""

    names: list[str]
    filters: dict[str, Any] = {}  # those of `status`


class Inputs(Struct):
    variables: list[str]  # their `send_environ`
    parcels: list[str]  # the digests of their code


class StopAll(Request):
    """The runs and sweeps that the origin started, and the runs in `names`."""

    names: list[str] = []
    timeout: float | None = None


# The methods of `Target`


class Lacks(Request):
    job: Job


class Start(Request):
    job: Job


class Poll(Request):
    """The answer comes once one of the runs has ended, or after `seconds`."""

    ids: list[str]
    seconds: float = 0


class Stop(Request):
    ids: list[str]
    reason: str
    wait: bool
    kill_after: float | None = None


class Seen(Struct):
    report: Report
    status: RunStatus | None = None
