"""The records in a run directory. A new field needs a default, so that older runs still open."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from rlaunch.runs.liveness import Identity

RUN_FORMAT = 2

Mode = str  # the name of an executor
StopSignal = Literal["TERM", "INT"]
# It becomes part of file names.
ProcessName = Annotated[str, Meta(pattern=r"\A\w[\w-]*\Z")]
Restart = Literal["never", "on-failure", "always"]
EndState = Literal["finished", "stopped", "failed"]
ProcessState = Literal[
    "waiting", "starting", "running", "debugging", "stalled", "restarting", "finished", "stopped", "failed"
]
END_STATES = ("finished", "stopped", "failed")


class Cause(StrEnum):
    """Why a run ended. Code asks this, and `Outcome.reason` is for people."""

    OTHER = "other"
    DONE = "done"
    CRASH = "crash"
    USER = "user"
    TIME_LIMIT = "time-limit"
    PRUNED = "pruned"
    SHUTDOWN = "shutdown"  # a signal from outside, as when the machine goes down
    VANISHED = "vanished"  # nothing of rlaunch was left to record an end
    DISK_FULL = "disk-full"


class Readiness(Struct, frozen=True):
    """With no condition, a program is ready once it has settled."""

    port: int | None = None
    output: str | None = None
    file: str | None = None
    exit: bool = False
    heartbeat: bool = False
    timeout: float | None = None
    http: str | None = None
    command: list[str] | None = None


class Health(Struct, frozen=True):
    """Checks of a program that has become ready."""

    http: str | None = None
    command: list[str] | None = None
    every: float = 10


class Process(Struct, frozen=True):
    """How to run one program. It holds the whole environment, so it is stored privately."""

    name: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    cores: list[int] | None = None
    after: list[str] = []
    ready: Readiness = Readiness()
    restart: Restart = "never"
    max_restarts: int = 5
    healthy_after: float = 120
    stall_timeout: float | None = None
    stop_timeout: float = 30
    main: bool = False
    optional: bool = False
    full_screen: bool = False
    stop_signal: StopSignal | None = None
    independent: bool = False
    gpus: int | None = None  # how many of its node's, which only Slurm knows
    preloads: list[str] = []  # with these imported, it may start as a fork that calls its module's `main`
    health: Health | None = None


class Member(Struct, frozen=True):
    """The public part of a `Process`."""

    name: ProcessName
    main: bool = False
    optional: bool = False
    node: int = 0
    pinned: bool = False  # others were told its address, so it cannot move
    independent: bool = False


class Node(Struct, frozen=True):
    name: str
    address: str


class Job(Struct, frozen=True):
    """A run's Slurm job. A `borrowed` one is an allocation of the user's, which rlaunch never cancels."""

    id: str
    label: str  # its name, or that of our step in it: ids are reused
    login: str
    borrowed: bool = False
    over: bool = False
    cluster: str | None = None  # empty for the local one. None leaves it to the caller's SLURM_CLUSTERS


class Launch(Struct, frozen=True):
    """One `up` or `resume`."""

    command: list[str]
    time: float
    host: str
    dir: str
    python: str
    packages: dict[str, str]
    git_commit: str | None
    launcher: Identity
    first_step: int = 0
    first_seconds: float = 0
    inodes: tuple[int, int] | None = None  # of the home and the run's directory: a rename keeps them, a copy does not
    trusted: bool = True  # false while a run from elsewhere has only been resumed without --trust
    other_pythons: dict[str, dict[str, str]] = {}  # the packages of any further interpreter that ran


class CodeVersion(Struct, frozen=True):
    process: str
    time: float
    digest: str


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = RUN_FORMAT
    id: str
    name: str
    profile: str
    mode: Mode
    cwd: str
    seed: int
    built_in: bool
    ports: dict[str, int]
    launches: Annotated[list[Launch], Meta(min_length=1)]
    members: list[Member] = []
    steps: int | None = None
    tensorboard: str | None = None
    return_tag: str | None = None
    stall_timeout: float | None = None
    nodes: list[Node] = []
    cores: int | None = None
    task: str | None = None  # the environment's id, or the script
    source: str | None = None  # the run and step that --from took the weights of
    code: str | None = None  # a digest of all the user's code that it has run
    frozen_code: str | None = None  # the snapshot that it runs from
    output: str = "output"  # the folder under the run that is the script's `{run_dir}`; empty for the run's own
    time_limit: float | None = None  # seconds after which each launch saves and stops
    working_copy: str | None = None  # the folder in which its processes find the frozen code
    variables: dict[str, str] = {}  # those of the shell that its code reads: a number as it is, else a digest
    sweep: str | None = None  # the sweep that it belongs to
    after: str | None = None  # the run or sweep that it waits for
    after_dir: str | None = None  # its `{after.run_dir}`
    rerun_of: str | None = None
    restarts: list[CodeVersion] = []  # each time that a process started again with other code


class ProcessRecord(Struct):
    """Written by the process's supervisor."""

    supervisor: Identity
    state: ProcessState = "waiting"
    program: Identity | None = None
    was_ready: bool = False
    restarts: int = 0
    strikes: float = 0
    exit_code: int | None = None
    cause: str | None = None
    error: str | None = None
    error_time: float | None = None
    node: str | None = None
    gpu_mask: str | None = None
    killed_after: float | None = None  # the seconds that it was given to stop
    stop_error: str | None = None  # an exception that it raised as it was being stopped, as from a failed save
    activity: str | None = None  # what its supervisor waits for
    ended: float | None = None  # when its program last did, for whatever reason
    lost_peer: bool = False  # its last crash was that of a broken connection
    request: str | None = None  # the id of the last `Request` that was carried out
    requested: float | None = None  # when that was
    held: bool = False  # it has ended and waits for the user, while the run goes on


class Request(Struct, frozen=True):
    """What the user last asked of one process."""

    id: str
    action: Literal["restart", "stop"]


class KeeperRecord(Struct):
    identity: Identity
    working: bool = False
    stalled: bool = False
    lost_nodes: list[str] = []
    interrupted: bool = False  # by Slurm, which may or may not start the job again
    seconds: float = 0  # since this launch's processes started


class TmuxRecord(Struct, frozen=True):
    socket: str
    server: Identity


class Outcome(Struct, frozen=True):
    state: EndState
    reason: str
    time: float
    error: str | None = None
    cause: Cause = Cause.OTHER
    kill_after: float | None = None  # `down --timeout`, which overrules each process's own patience


class Heartbeat(Struct, frozen=True):
    """`seconds` is the wall time by activity since the program started."""

    count: int
    seconds: dict[str, float] = {}
    device: str | None = None


class Progress(Struct, frozen=True):
    """Training at one moment. `seconds` counts training time only, across resumes."""

    step: int = 0
    seconds: float = 0
    steps_per_second: float = 0
    episodes: int = 0
    mean_return: float | None = None
    scalars: dict[str, float] = {}
    updates: int = 0


class HeldOut(Struct, frozen=True):
    """The score of one checkpoint on levels that it was not trained on."""

    step: int
    mean_return: float


class Visits(Struct, frozen=True):
    """For each of a worker's games, the steps spent in each cell of its map, row after row."""

    counts: list[list[int]]
    format: int = 1


class TraceRequest(Struct, frozen=True):
    seconds: float
    path: str


class BeforeResume(Struct, frozen=True):
    """The records that a `resume` replaced, so that one which fails can be undone."""

    manifest: Manifest
    settings: dict[str, str | None]  # the text of each settings file, by its name
    outcome: Outcome
    progress: Progress | None
    is_undone: bool = False
