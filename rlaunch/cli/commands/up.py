"""`rlaunch up`, `run` and `train`: starting a new run."""

import shlex
from dataclasses import dataclass
from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import foreground
from rlaunch.cli.views import plan as plan_view
from rlaunch.common.errors import UserError
from rlaunch.config import document, load
from rlaunch.config.command import command_name, command_profile
from rlaunch.config.load import Override
from rlaunch.config.schema import Profile
from rlaunch.config.writing import editable_yaml
from rlaunch.launch import chosen, start, warm_start
from rlaunch.launch.executors import DEFAULT_MODE, executor_for
from rlaunch.queue import submit
from rlaunch.runs.rundir import RunDir

Name = Annotated[str | None, typer.Option(help="Default: the profile's or script's name, numbered if taken.")]
Pdb = Annotated[bool, typer.Option("--pdb", help="Open a debugger where a process fails.")]
After = Annotated[
    str | None,
    typer.Option(
        metavar="RUN",
        autocompletion=options.complete_run,
        help="Queue it until that run or sweep has finished. {after.run_dir} is that run's {run_dir}.",
    ),
]
Source = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN", autocompletion=options.complete_run, help="Start from its weights."),
]
Visualise = Annotated[bool, typer.Option("--visualise", "--visualize", help="Add a window in which the agent plays.")]
DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Print the plan and start nothing.")]


@dataclass(frozen=True)
class NewRunFlags:
    """The flags that `up` and `run` share."""

    name: Name = None
    labels: options.Labels = None
    mode: options.Mode = None
    env_id: options.EnvId = None
    log_dir: options.LogDir = None
    seed: options.Seed = None
    queue: options.Queue = False
    after: After = None
    pdb: Pdb = False
    dry_run: DryRun = False
    as_json: options.Json = False

    def overrides(self, flags: options.RunFlags, **more: object) -> list[Override]:
        if (cluster := flags.slurm_overrides()) and not executor_for((self.mode or DEFAULT_MODE).lower()).on_cluster:
            raise UserError(f"{cluster[0].flag} is for Slurm. Add --mode slurm, or leave it out.")
        return flags.overrides(env_id=self.env_id, seed=self.seed, pdb=self.pdb, **more)


def start_new_run(profile: Profile, profile_name: str, new: NewRunFlags, source: RunDir | None = None) -> None:
    log_dir, labels = options.absolute(new.log_dir), new.labels or []
    request = start.Request(profile, profile_name, new.name, new.mode, log_dir, source, labels=labels)
    planned = submit.up(request, new.dry_run, new.queue, after=new.after)
    if not new.dry_run:
        foreground.accompany(planned, new.as_json)
    elif new.as_json:
        output.print_json(plan_view.plan_json(planned))
    else:
        for notice in planned.notices:
            output.note(notice)
        print(plan_view.plan_text(planned))


def refuse_a_script(profile: str) -> None:
    if profile.endswith((".py", ".sh")):
        command = shlex.join(["python" if profile.endswith(".py") else "bash", profile])
        raise UserError(
            f"{profile} is a script, not a profile. Run it with `rlaunch run -- {command}`, "
            f"or several times with `rlaunch sweep --seeds 3 -- {command} --seed {{seed}}`."
        )


def up(
    profile: options.ProfileName,
    flags: options.RunFlags,
    new: NewRunFlags,
    source: Source = None,
    visualise: Visualise = False,
) -> None:
    """Start a run, and return once it works.

    \b
    Examples:
      rlaunch up pong-feudal --workers 8
      rlaunch up atari -e ALE/Breakout-v5 --set optimizer.learning_rate=5e-4
      rlaunch up my-scripts.yaml --mode child
      rlaunch up pong-feudal --workers 64 --mode slurm --nodes 4
    """
    refuse_a_script(profile)
    path, changes = load.locate(profile), new.overrides(flags, visualise=visualise)
    origin = None if source is None else subject.best_run(source)
    loaded = load.load_profile(path, changes, tell=output.note, choose=chosen.with_choices)
    if origin:
        loaded = warm_start.with_layers_of(origin, loaded, changes, output.note)
    start_new_run(loaded, path.stem, new, origin)


def run(
    flags: options.RunFlags,
    new: NewRunFlags,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND...", help="It may hold placeholders such as {seed}.")
    ] = None,
    metric: options.Metric = None,
) -> None:
    """Run one command, with no profile.

    \b
    Examples:
      rlaunch run -- python ppo.py --seed 1
      rlaunch run --gpus 1 --label baseline --metric eval/score -- ./train.sh
      rlaunch run --after ppo --time-limit 1h -- python evaluate.py {after.run_dir}
    """
    profile = command_profile(command or [], new.overrides(flags), metric)
    start_new_run(profile, command_name(command or []), new)


def train(
    env: Annotated[
        str, typer.Argument(metavar="ENV", help="A Gymnasium, Atari, Doom or Procgen id, or your own as module:name.")
    ],
    flags: options.RunFlags,
    new: NewRunFlags,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="ppo, sac, dqn, a3c, feudal, vtrace or r2d2. Default: chosen.")
    ] = None,
    source: Source = None,
    visualise: Visualise = False,
    print_profile: Annotated[bool, typer.Option("--print", help="Print the chosen profile and start nothing.")] = False,
) -> None:
    """Train a built-in agent on an environment, with settings chosen from its spaces.

    It ends at the task's reward threshold, if it has one, or after a budget of steps.

    \b
    Examples:
      rlaunch train CartPole-v1
      rlaunch train my_task:Reach --agent sac --steps 1e5
      rlaunch train Acrobot-v1 --print > acrobot.yaml
    """
    if new.env_id:
        raise UserError(f"The environment is given twice, as {env} and with -e. Leave -e out.")
    origin = None if source is None else subject.best_run(source)
    agent = agent or (warm_start.agent_of(origin) if origin else None)
    changes = load.flag_overrides({"--env-id": ("env.id", env), "--agent": ("agent.name", agent)})
    changes += new.overrides(flags, visualise=visualise)
    nodes = chosen.with_choices([document.from_value({}, "--agent")], changes, output.note, ends=True)
    profile = load.bind_profile(nodes, changes)
    if origin:
        profile = warm_start.with_layers_of(origin, profile, changes, output.note)
    if print_profile:
        print(editable_yaml(profile), end="")
    else:
        start_new_run(profile, env.replace(":", "/").rpartition("/")[2] or env, new, origin)
