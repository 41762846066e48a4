"""The `rlaunch` command."""

import sys
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from rlaunch.cli import options, output, routing, serving
from rlaunch.common.errors import UserError
from rlaunch.common.references import import_object
from rlaunch.launch import notifier
from rlaunch.runs import migrations
from rlaunch.targets import requests

# Each command's module in `rlaunch.cli.commands`, and its function there.
COMMANDS = {
    "up": "up:up",
    "train": "up:train",
    "run": "up:run",
    "attach": "attach:attach",
    "status": "status:status",
    "top": "top:top",
    "logs": "status:logs",
    "label": "status:label",
    "doctor": "doctor:doctor",
    "down": "down:down",
    "wait": "wait:wait",
    "resume": "resume:resume",
    "rerun": "resume:rerun",
    "restart": "processes:restart",
    "stop": "processes:stop",
    "scale": "processes:scale",
    "clean": "clean:clean",
    "watch": "play:watch",
    "eval": "play:evaluate",
    "export": "play:export",
    "compare": "compare:compare",
    "diff": "diff:diff",
    "curves": "compare:curves",
    "sweep": "sweep:sweep",
    "queue": "queue:queue",
    "fetch": "hosts:fetch",
    "hosts": "hosts:list_hosts",
    "profile": "doctor:profile",
    "profiles": "profiles:profiles",
    "import": "profiles:import_file",
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rlaunch {version('rlaunch')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Launch, follow and judge reinforcement-learning runs.

    \b
    Example:
      rlaunch up pong-feudal --workers 8
      rlaunch run -- python ppo.py --seed 1
      rlaunch attach
      rlaunch doctor pong-feudal
    """


def _function(command: str) -> Callable[..., None]:
    return import_object(f"rlaunch.cli.commands.{COMMANDS[command]}")


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        name="rlaunch",
        callback=_root,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        command = routing.on_any_host(name, _function(name))
        # The flags after `run`'s command belong to that command, also with no `--` before it.
        app.command(name, context_settings={"allow_interspersed_args": name != "run"})(
            options.with_flag_groups(command)
        )
    app.command(requests.COMMAND, hidden=True)(
        serving.server(lambda name: _function(name) if name in COMMANDS else None)
    )
    return app


def main() -> None:
    output.guard_streams()
    migrations.upgrade_home()
    notifier.revive()
    try:
        # Only the command that was asked for is imported, since some need heavy libraries.
        word = sys.argv[1] if sys.argv[1:] else ""
        make_app([word] if word in COMMANDS else [] if word == requests.COMMAND else COMMANDS)(prog_name="rlaunch")
    except UserError as error:
        output.fail(str(error), error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        output.fail(f"{place}{error.strerror or error}. Check the path, its permissions and free space.", 1)
