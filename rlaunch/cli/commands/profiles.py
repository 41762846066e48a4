"""`rlaunch profiles` and `import`: listing profiles, and making one from another tool's file."""

import filecmp
from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError
from rlaunch.config import load
from rlaunch.config.agent_keys import with_task_defaults
from rlaunch.config.shown import SHOWN
from rlaunch.config.stored import public_settings
from rlaunch.config.writing import editable_yaml
from rlaunch.launch.chosen import with_choices


def profiles(
    name: Annotated[str | None, typer.Argument(metavar="NAME", autocompletion=options.complete_profile)] = None,
    as_json: options.Json = False,
) -> None:
    """List the profiles and what each has reached, or print one as YAML ready to edit.

    \b
    Example:
      rlaunch profiles pong-a3c > mine.yaml
    """

    if name is not None:
        loaded = load.load_profile(load.locate(name), choose=with_choices)
        if as_json:
            output.print_json(public_settings(with_task_defaults(loaded)))
        else:
            print(editable_yaml(loaded), end="")
        return
    entries: list[dict[str, str | None]] = []
    for known, path in sorted(load.available().items()):
        shown = None
        try:
            notices: list[str] = []
            description = load.load_outline(path, tell=notices.append).description
            description += f" (`rlaunch profiles {known}` lists what differs)" * bool(notices)
            # In a clone, ./profiles has copies of the shipped ones.
            if known in SHOWN and filecmp.cmp(path, load.SHIPPED / f"{known}.yaml"):
                shown = SHOWN[known]
        except UserError as error:
            description = f"Not valid: {error}"
        entries.append({"name": known, "description": description, "path": str(path), "shown": shown})
    if as_json:
        output.print_json(entries)
        return
    listing = output.table("profile", "description")
    for entry in entries:
        listing.add_row(entry["name"], "\n".join(filter(None, (entry["description"], entry["shown"]))))
    output.console().print(listing)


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
