"""`rlaunch import`."""

from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import output
from rlaunch.common.errors import UserError


def import_file(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="A shell script, a tmuxp file, a Procfile or a starter-kit experiment."),
    ] = None,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="The arguments that you give the shell script.")
    ] = None,
    path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a new file, and not to stdout.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read this live tmux session, in place of a file.")
    ] = None,
    socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The socket of that session's server, if not the default.")
    ] = None,
) -> None:
    """Turn a tmux or nohup script, a live tmux session, a tmuxp file or a Procfile into a profile.

    It runs nothing that the file holds, and names on stderr each line that it does not carry over.

    \b
    Examples:
      rlaunch import launch.sh -o profiles/mine.yaml -- --workers 4
      rlaunch import --session train
    """
    from rlaunch.config.formats import importing  # the shell's grammar is slow to load

    if session is not None and file is None:
        text, differences = importing.convert_session(session, socket and socket.expanduser())
    elif file and session is None and socket is None:
        text, differences = importing.convert(file.expanduser(), arguments or ())
    else:
        raise UserError("Name a file, or else a live tmux session with --session NAME and perhaps --socket PATH.")
    for difference in differences:
        output.note(difference)
    if path is None:
        print(text, end="")
    elif path.exists():
        raise UserError(f"{path} exists, and was left as it is. Choose another --output.")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        if "environ:" in text:
            path.touch(mode=0o600)  # variables, above all those of a .env file, may be secrets
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}. Check it with `rlaunch up {path} --dry-run`.")
