"""`rlaunch import`."""

from pathlib import Path
from typing import Annotated

import typer

from rlaunch.cli import output
from rlaunch.common.errors import UserError


def import_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A tmuxp YAML file or a Procfile.")],
    path: Annotated[Path | None, typer.Option("--output", "-o", help="Write a new file, not to stdout.")] = None,
) -> None:
    """Turn a tmuxp file or a Procfile into a profile.

    \b
    Example:
      rlaunch import session.yaml -o profiles/mine.yaml
    """
    from rlaunch.config.formats.importing import convert

    text, left_out = convert(file.expanduser())
    for item in left_out:
        output.note(f"Not carried over: {item}")
    if path is None:
        print(text, end="")
    elif path.exists():
        raise UserError(f"{path} exists, and was left as it is. Choose another --output.")
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}. Check it with `rlaunch up {path} --dry-run`.")
