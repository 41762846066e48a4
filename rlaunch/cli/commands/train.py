"""`rlaunch train`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output, subject
from rlaunch.cli.commands.up import NewRunFlags, start_new_run
from rlaunch.common.errors import UserError
from rlaunch.config import document, load
from rlaunch.config.writing import editable_yaml
from rlaunch.launch import chosen, warm_start


def train(
    env: Annotated[
        str, typer.Argument(metavar="ENV", help="A Gymnasium, Atari, Doom or Procgen id, or your own as module:name.")
    ],
    flags: options.RunFlags,
    new: NewRunFlags,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="ppo, sac, dqn, a3c, feudal, vtrace or r2d2. Default: chosen.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN", autocompletion=options.complete_run, help="Start from its weights."),
    ] = None,
    visualise: Annotated[
        bool, typer.Option("--visualise", "--visualize", help="Add a window in which the agent plays.")
    ] = False,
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
