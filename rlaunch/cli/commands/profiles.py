"""`rlaunch profiles`."""

from typing import Annotated

import typer

from rlaunch.cli import options, output
from rlaunch.common.errors import UserError


def profiles(
    name: Annotated[str | None, typer.Argument(metavar="NAME", autocompletion=options.complete_profile)] = None,
    as_json: options.Json = False,
) -> None:
    """List the profiles and what each has reached, or print one as YAML ready to edit.

    \b
    Example:
      rlaunch profiles pong-a3c > mine.yaml
    """
    from rlaunch.config import load
    from rlaunch.config.agent_keys import with_task_defaults
    from rlaunch.config.shown import SHOWN
    from rlaunch.config.stored import public_settings
    from rlaunch.config.writing import editable_yaml
    from rlaunch.launch.chosen import with_choices

    if name is not None:
        loaded = load.load_profile(load.locate(name), choose=with_choices)
        if as_json:
            output.print_json(public_settings(with_task_defaults(loaded)))
        else:
            print(editable_yaml(loaded), end="")
        return
    entries: list[dict[str, str | None]] = []
    for known, path in sorted(load.available().items()):
        try:
            notices: list[str] = []
            description = load.load_profile(path, tell=notices.append).description
            description += f" (`rlaunch profiles {known}` lists what differs)" * bool(notices)
        except UserError as error:
            description = f"Not valid: {error}"
        shown = SHOWN.get(known) if path.parent == load.SHIPPED else None
        entries.append({"name": known, "description": description, "path": str(path), "shown": shown})
    if as_json:
        output.print_json(entries)
        return
    listing = output.table("profile", "description")
    for entry in entries:
        listing.add_row(entry["name"], "\n".join(filter(None, (entry["description"], entry["shown"]))))
    output.console().print(listing)
