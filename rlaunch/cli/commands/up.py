"""`rlaunch up`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.runs import home


def up(
    profile: options.ProfileName,
    flags: options.RunFlags,
    name: Annotated[str | None, typer.Option(help="Default: the profile's name, numbered if taken.")] = None,
    mode: options.Mode = None,
    env_id: options.EnvId = None,
    log_dir: options.LogDir = None,
    seed: options.Seed = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN", autocompletion=options.complete_run, help="Start from its weights."),
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open a debugger where a process fails.")] = False,
    visualise: Annotated[
        bool, typer.Option("--visualise", "--visualize", help="Add a window in which the agent plays.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", "-n", help="Print the plan and start nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Start a run, and return once it works.

    \b
    Examples:
      rlaunch up pong-feudal --workers 8
      rlaunch up pong-a3c -e BreakoutDeterministic-v4 --set optimizer.learning_rate=5e-4
      rlaunch up my-scripts.yaml --mode child
      rlaunch up pong-feudal --workers 64 --mode slurm --nodes 4
    """
    from rlaunch.cli.views import foreground
    from rlaunch.cli.views import plan as plan_view
    from rlaunch.config import load
    from rlaunch.launch import start, warm_start

    path = load.locate(profile)
    changes = flags.overrides(env_id=env_id, seed=seed, pdb=pdb, visualise=visualise)
    if (cluster := flags.slurm_overrides()) and (mode or "").lower() != "slurm":
        raise UserError(f"{cluster[0].flag} is for Slurm. Add --mode slurm, or leave it out.")
    origin = None if source is None else home.find_run(source)
    loaded = load.load_profile(path, changes, tell=output.note)
    if origin:
        loaded = warm_start.with_layers_of(origin, loaded, changes, output.note)
    request = start.Request(loaded, path.stem, name, mode, options.absolute(log_dir), origin)
    planned = start.up(request, dry_run)
    if not dry_run:
        foreground.accompany(planned, as_json)
    elif as_json:
        output.print_json(plan_view.plan_json(planned))
    else:
        for notice in planned.notices:
            output.note(notice)
        print(plan_view.plan_text(planned))
