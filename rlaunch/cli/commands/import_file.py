"""`rlaunch import`."""

from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import output
from rlaunch.common.errors import UserError


def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A tmuxp file, Procfile or kit experiment.")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Write a new file, not to stdout.")] = None,
) -> None:
    """Turn a tmuxp file, a Procfile or a starter-kit experiment into a profile.

    \b
    Example:
      rlaunch import session.yaml -o profiles/mine.yaml
    """
    from rlaunch.config.formats.importing import convert

    text, differences = convert(file.expanduser())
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
