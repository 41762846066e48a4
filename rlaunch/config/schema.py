"""What a profile may say. docs/profiles.md describes each key."""

from typing import Annotated, Literal

from msgspec import Meta

from rlaunch.algos.settings import AgentSettings, OptimizerSettings
from rlaunch.common.fields import Fraction, Positive, Section, Size
from rlaunch.config.notify import NotifySettings
from rlaunch.curves.settings import ScriptMetricsSettings
from rlaunch.envs.settings import EnvSettings, Level

PROFILE_VERSION = 1
MAX_PROCESSES = 1024

Count = Annotated[int, Meta(ge=0, le=MAX_PROCESSES)]
Workers = Annotated[int, Meta(ge=1, le=MAX_PROCESSES)]
Text = Annotated[str, Meta(min_length=1)]
Line = Annotated[str, Meta(pattern=r"\A[^\n\r]+\Z")]
Environ = dict[str, str | tuple[str, ...] | None]  # a list is a search path, in which $NAME is expanded


class Ready(Section, frozen=True):
    port: Text | None = None
    output: Text | None = None
    file: Text | None = None
    exit: bool = False
    timeout: Positive = 600.0


class ProcessSettings(Section, frozen=True):
    command: str | tuple[str, ...]
    count: Count | Literal["{workers}"] | None = None
    gpus: Count | None = None
    cwd: Text | None = None
    environ: Environ = {}
    after: tuple[str, ...] = ()
    ready: Ready | None = None
    restart: Literal["never", "on-failure", "always"] = "never"
    main: bool = False
    optional: bool = False
    independent: bool = False
    stall_timeout: Positive | None = None
    stop_signal: Literal["TERM", "INT"] | None = None

    def instances(self, workers: int) -> int:
        return 1 if self.count is None else self.count if isinstance(self.count, int) else workers


class ServerSettings(Section, frozen=True):
    host: Text = "127.0.0.1"
    rollouts_in_flight: Workers | None = None
    gradients_per_update: Workers | None = None
    max_gradient_age: Size = 64


class LearnerSettings(Section, frozen=True):
    batch: Size = 16
    max_wait: Annotated[float, Meta(ge=0, le=10)] = 0.005
    precision: Literal["auto", "float32", "bfloat16"] = "auto"


class ReplaySettings(Section, frozen=True):
    capacity: Annotated[int, Meta(ge=1, le=10**12)] = 200_000
    warm_up: Annotated[int, Meta(ge=1, le=10**12)] = 5_000
    ratio: Positive = 2.0
    priority_exponent: Fraction = 0.9
    importance_exponent: Fraction = 0.6


class HoldoutSettings(Section, frozen=True):
    episodes: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    start_level: Level = 1_000_000
    num_levels: Annotated[int, Meta(ge=1, lt=2**30)] = 100_000


class SlurmSettings(Section, frozen=True):
    nodes: Workers | None = None
    partition: Line | None = None
    account: Line | None = None
    time: Line | None = None
    cpus_per_node: Size | None = None
    gpus_per_node: Line | None = None
    memory: Line | None = None
    options: tuple[Line, ...] = ()
    warning_seconds: Annotated[int, Meta(ge=1, le=65535)] = 90


class CheckpointSettings(Section, frozen=True):
    every_seconds: Positive = 60.0
    keep: Size = 3


class SupervisionSettings(Section, frozen=True):
    max_restarts: Annotated[int, Meta(ge=0, le=1_000_000)] = 5
    healthy_after: Positive = 120.0
    stall_timeout: Positive = 60.0
    stop_timeout: Positive = 10.0


class Profile(Section, frozen=True):
    version: Annotated[int, Meta(ge=1)] = PROFILE_VERSION
    description: str = ""
    extend: Text | None = None
    workers: Workers | None = None
    steps: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    python: Text | None = None
    cwd: Text | None = None
    environ: Environ = {}
    send_environ: tuple[Text, ...] = ()
    gpus: str | tuple[str, ...] | None = None
    cpus: str | tuple[str, ...] | None = None
    memory: Text | None = None
    threads: Workers | None = None
    ports: dict[str, Annotated[int, Meta(ge=1, le=65535)]] = {}
    tensorboard: bool | None = None
    tensorboard_host: Text = "127.0.0.1"
    htop: bool | None = None
    layout: Literal["panes", "windows"] = "panes"
    pdb: bool = False
    visualise: bool = False
    patience_steps: Annotated[int, Meta(ge=1)] = 300_000
    supervision: SupervisionSettings = SupervisionSettings()
    slurm: SlurmSettings = SlurmSettings()
    notify: NotifySettings = NotifySettings()

    processes: dict[str, ProcessSettings] = {}
    vars: dict[str, str] = {}
    metrics: ScriptMetricsSettings | None = None

    env: EnvSettings | None = None
    agent: AgentSettings = AgentSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    server: ServerSettings = ServerSettings()
    learner: LearnerSettings = LearnerSettings()
    replay: ReplaySettings = ReplaySettings()
    holdout: HoldoutSettings = HoldoutSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    target_return: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    return_window: Size = 20
    clip_every_seconds: Positive | None = 600.0

    @property
    def built_in(self) -> bool:
        return not self.processes

    @property
    def training_env(self) -> EnvSettings:
        assert self.env is not None, "only profiles for own scripts lack an environment"
        return self.env


BUILT_IN_KEYS = (
    "agent", "optimizer", "server", "checkpoints", "device", "target_return", "return_window",
    "clip_every_seconds", "visualise", "learner", "replay", "holdout",
)  # fmt: skip
SCRIPT_KEYS = ("vars", "metrics")
