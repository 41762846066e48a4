"""What a profile may say. docs/reference.md is made from the text under each key."""

from typing import Annotated, Literal

from msgspec import Meta

from rlaunch.algos.settings import AgentSettings, OptimizerSettings
from rlaunch.common.fields import Duration, Fraction, Positive, Section, Size
from rlaunch.config.notify import NotifySettings
from rlaunch.curves.settings import ScriptMetricsSettings
from rlaunch.envs.settings import EnvSettings, Level

PROFILE_VERSION = 2
MAX_PROCESSES = 1024

Count = Annotated[int, Meta(ge=0, le=MAX_PROCESSES)]
Workers = Annotated[int, Meta(ge=1, le=MAX_PROCESSES)]
Text = Annotated[str, Meta(min_length=1)]
Line = Annotated[str, Meta(pattern=r"\A[^\n\r]+\Z")]
Environ = dict[str, str | tuple[str, ...] | None]  # a list is a search path, in which $NAME is expanded


class Ready(Section, frozen=True):
    port: Text | None = None
    """It is ready once this port listens. Give a number, or the NAME of a `{port.NAME}`."""
    output: Text | None = None
    """It is ready once it has printed this text."""
    file: Text | None = None
    """It is ready once this file exists."""
    exit: bool = False
    """It is ready once it has finished, as for a step that prepares data."""
    http: Text | None = None
    """It is ready once this URL answers with success."""
    command: str | tuple[str, ...] | None = None
    """It is ready once this command exits with 0."""
    timeout: Duration | None = None
    """The time in which it must meet all of its conditions. By default there is no limit."""


class HealthSettings(Section, frozen=True):
    http: Text | None = None
    """It is healthy while this URL answers with success."""
    command: str | tuple[str, ...] | None = None
    """It is healthy while this command exits with 0."""
    every: Duration = 10.0
    """The time between checks. After three failures in a row it shows as stalled. After five it is stopped, and
    restarted by its rule."""

    def __post_init__(self) -> None:
        if not (self.http or self.command):
            raise ValueError("http is missing. Give a URL, or a `command`.")


class ProcessSettings(Section, frozen=True):
    command: str | tuple[str, ...]
    """A list of arguments, or a string that is split as a shell would. No shell runs it; for one, write
    `[sh, -c, "..."]`. A leading `python` or `python3` is the run's interpreter."""
    count: Count | Literal["{workers}"] | None = None
    """A number, or `"{workers}"`. The processes are then named `actor-0`, `actor-1` and so on."""
    gpus: Count | None = None
    """How many GPUs it gets, in turn from `--gpus` or the visible ones. With 0 it sees none, and by default yours."""
    python: Text | None = None
    """Its own interpreter, venv or conda environment, activated in full."""
    cwd: Text | None = None
    """Its own folder."""
    environ: Environ = {}
    """Its own variables, on top of the profile's."""
    after: tuple[str, ...] = ()
    """The processes that must be ready before it starts."""
    ready: Ready | None = None
    health: HealthSettings | None = None
    restart: Literal["never", "on-failure", "always"] = "never"
    """When it is started again."""
    main: bool = False
    """The run finishes when all main processes have. With none, it waits for every process."""
    optional: bool = False
    """Its failure does not fail the run, and the run does not wait for its end."""
    independent: bool = False
    """Its failure does not stop the other processes. The run fails once they have ended."""
    stall_timeout: Duration | None = None
    """The time without a new value of the return after which it is treated as stalled. It needs `metrics`."""
    stop_signal: Literal["TERM", "INT"] | None = None
    """The signal that asks it to stop. By default that is `TERM` if it has a handler for it, and otherwise `INT`, as
    from Ctrl-C."""

    def instances(self, workers: int) -> int:
        return 1 if self.count is None else self.count if isinstance(self.count, int) else workers


class ServerSettings(Section, frozen=True):
    host: Text = "127.0.0.1"
    """The address on which the server or learner listens, on one machine."""
    rollouts_in_flight: Workers | None = None
    """Workers beyond this number, by default the cores, wait their turn. Raise it for an environment that sleeps."""
    gradients_per_update: Workers | None = None
    """Their mean makes one update, so that more cores give a larger batch and not staler gradients. The default is
    half the rollouts in flight."""
    max_gradient_age: Size = 64
    """A gradient that is more updates old than this is dropped."""


class LearnerSettings(Section, frozen=True):
    batch: Size = 16
    """The sequences in one update. V-trace takes whole rollouts of actors until it has at least this many."""
    max_wait: Annotated[float, Meta(ge=0, le=10)] = 0.005
    """The longest time, in seconds, that an actor's request waits for others to fill its batch."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The encoder's precision when it learns. `auto` is `bfloat16` on a GPU that has it, and for PPO on pictures on
    a CPU with bfloat16 instructions. Acting is always in `float32`."""


class ReplaySettings(Section, frozen=True):
    capacity: Annotated[int, Meta(ge=1, le=10**12)] = 200_000
    """The steps that the buffer holds, or that all the workers together keep for `agent.replays`."""
    warm_up: Annotated[int, Meta(ge=1, le=10**12)] = 5_000
    """The steps that are stored before learning begins."""
    ratio: Positive = 2.0
    """The steps that are learned from for each step that is stored."""
    priority_exponent: Fraction = 0.9
    """A sequence is sampled in proportion to its priority to this power."""
    importance_exponent: Fraction = 0.6
    """How fully the loss corrects for that sampling, from 0 to 1."""


class HoldoutSettings(Section, frozen=True):
    episodes: Annotated[int, Meta(ge=0, le=1_000_000)] = 0
    """Above 0, a process scores each checkpoint with this many episodes on held-out Procgen levels. The score of a
    finished run's final checkpoint is its `test_return`."""
    start_level: Level = 1_000_000
    """The first held-out level."""
    num_levels: Annotated[int, Meta(ge=1, lt=2**30)] = 100_000
    """How many levels are held out."""


class SlurmSettings(Section, frozen=True):
    nodes: Workers | None = None
    """How many nodes the job has. The default is one."""
    partition: Line | None = None
    """The job's partition."""
    account: Line | None = None
    """The job's account."""
    time: Line | None = None
    """The job's time limit, as Slurm writes it. The run saves and is requeued shortly before."""
    cpus_per_node: Size | None = None
    """The cores on each node. By default there is one for each busy process."""
    gpus_per_node: Line | None = None
    """The GPUs on each node, as N or TYPE:N."""
    memory: Line | None = None
    """The memory on each node, such as `16G`."""
    options: tuple[Line, ...] = ()
    """More options for `sbatch`, such as `--qos=high`."""
    warning_seconds: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """How long before the job's time limit the run begins to save. By default that is a twentieth of `time`, at
    least 90 seconds and at most 600."""


class CheckpointSettings(Section, frozen=True):
    every_seconds: Duration = 60.0
    """How often a checkpoint is saved."""
    keep: Size = 3
    """How many of the latest checkpoints are kept, beside the best."""


class SupervisionSettings(Section, frozen=True):
    max_restarts: Annotated[int, Meta(ge=0, le=1_000_000)] = 5
    """The crashes in a row after which the run fails."""
    healthy_after: Duration = 120.0
    """The time of work after which earlier crashes are forgotten."""
    stall_timeout: Duration = 60.0
    """The time without progress after which a built-in agent's process is `stalled`."""
    stop_timeout: Duration = 30.0
    """The time that a process may stay idle after the stop signal before it is killed. One that computes gets four
    times that, and one that is writing files up to an hour."""


class Profile(Section, frozen=True):
    version: Annotated[int, Meta(ge=1)] = PROFILE_VERSION
    """The format of this file. Beside an `agent` section it also fixes the defaults at those of this reference, where
    they are otherwise chosen for the task."""
    description: str = ""
    """The line that `rlaunch profiles` shows."""
    extend: Text | None = None
    """The profile that this one changes."""
    workers: Workers | None = None
    """How many workers there are. The default follows the cores."""
    steps: Annotated[int, Meta(ge=1, le=10**15)] | None = None
    """The step at which training ends. Without it, a run goes on until it is stopped."""
    time_limit: Duration | None = None
    """The time after which the run saves and stops, such as `8h`."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    """Without one, a seed is drawn and recorded with the run."""
    python: Text | None = None
    """The interpreter, venv or conda environment, activated in full. The default is the active one."""
    cwd: Text | None = None
    """The processes' folder. The default is where the command was given."""
    environ: Environ = {}
    """Variables for every process. `null` unsets one, and a list is a search path in which `$NAME` is expanded."""
    send_environ: tuple[Text, ...] = ()
    """The variables of your shell that go along to another machine."""
    gpus: str | tuple[str, ...] | None = None
    """The GPUs, as `--gpus` takes them."""
    cpus: str | tuple[str, ...] | None = None
    """The cores that every process is pinned to, such as `0-5`."""
    memory: Text | None = None
    """The memory that the queue keeps free for the run, such as `8G`. The default is an estimate."""
    threads: Workers | None = None
    """The threads of each process. By default your own scripts share out the cores, and in a queue get one each."""
    ports: dict[str, Annotated[int, Meta(ge=1, le=65535)]] = {}
    """Fixed ports by name, such as `{tb: 6006}`. Others get free ones."""
    tensorboard: bool | None = None
    """Whether TensorBoard runs. By default it does for built-in agents, and for scripts that have `metrics`."""
    tensorboard_host: Text = "127.0.0.1"
    """The address on which TensorBoard listens."""
    htop: bool | None = None
    """Whether tmux shows htop. By default it does for built-in agents."""
    layout: Literal["panes", "windows"] = "panes"
    """In tmux, `panes` puts several processes in a window, and `windows` gives each its own."""
    pdb: bool = False
    """Opens the debugger in a process that raises."""
    visualise: bool = False
    """Adds a tmux window in which the agent plays."""
    patience_steps: Annotated[int, Meta(ge=1)] = 300_000
    """The steps after which `doctor` may call a return flat."""
    supervision: SupervisionSettings = SupervisionSettings()
    slurm: SlurmSettings = SlurmSettings()
    notify: NotifySettings = NotifySettings()

    processes: dict[str, ProcessSettings] = {}
    """Your own processes, by name. A profile without any trains a built-in agent."""
    vars: dict[str, str] = {}
    """Your own values for `{vars.NAME}`, which `--set` and `sweep` can change."""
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
    """`auto` uses CUDA with `--gpus`, and says so if it must use the CPU. `cuda` insists on a GPU."""
    target_return: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    """The run finishes when the mean return reaches this."""
    return_window: Size = 20
    """How many of the latest episodes make the mean return."""
    clip_every_seconds: Duration | None = 600.0
    """How often TensorBoard gets a clip of the agent playing."""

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
