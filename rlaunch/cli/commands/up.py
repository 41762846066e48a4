"""`rlaunch up`."""

import shlex
from dataclasses import dataclass
from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.views import foreground
from rlaunch.cli.views import plan as plan_view
from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.load import Override
from rlaunch.config.schema import Profile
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
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN", autocompletion=options.complete_run, help="Start from its weights."),
    ] = None,
    visualise: Annotated[
        bool, typer.Option("--visualise", "--visualize", help="Add a window in which the agent plays.")
    ] = False,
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
