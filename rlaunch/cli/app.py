"""The `rlaunch` command."""

from collections.abc import Callable
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.cli.commands import (
    attach,
    clean,
    compare,
    doctor,
    down,
    import_file,
    logs,
    play,
    profile,
    profiles,
    queue,
    resume,
    run,
    scale,
    status,
    sweep,
    top,
    up,
    wait,
)
from rlaunch.common.errors import UserError

app = typer.Typer(
    name="rlaunch",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "up": up.up,
    "run": run.run,
    "attach": attach.attach,
    "status": status.status,
    "top": top.top,
    "logs": logs.logs,
    "doctor": doctor.doctor,
    "down": down.down,
    "wait": wait.wait,
    "resume": resume.resume,
    "scale": scale.scale,
    "clean": clean.clean,
    "watch": play.watch,
    "eval": play.evaluate,
    "compare": compare.compare,
    "sweep": sweep.sweep,
    "queue": queue.queue,
    "profile": profile.profile,
    "profiles": profiles.profiles,
    "import": import_file.import_file,
}
for name, command in COMMANDS.items():
    # The flags after `run`'s command belong to that command, also with no `--` before it.
    app.command(name, context_settings={"allow_interspersed_args": name != "run"})(options.with_flag_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rlaunch {version('rlaunch')}")
        raise typer.Exit


@app.callback()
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


def main() -> None:
    output.guard_streams()
    try:
        app(prog_name="rlaunch")
    except UserError as error:
        output.fail(str(error), error.exit_status)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        output.fail(f"{place}{error.strerror or error}. Check the path, its permissions and free space.", 1)
