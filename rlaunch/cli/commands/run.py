"""`rlaunch run`."""

from typing import Annotated

import typer

from rlaunch.cli import options
from rlaunch.cli.commands.up import NewRunFlags, start_new_run
from rlaunch.config.command import command_name, command_profile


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
