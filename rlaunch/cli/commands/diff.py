"""`rlaunch diff`."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from rlaunch.cli import options, output
from rlaunch.config.placeholders import split_command
from rlaunch.config.stored import flatten, public_settings, stored_profile
from rlaunch.launch.snapshot import tracking
from rlaunch.launch.snapshot.record import Snapshot
from rlaunch.runs import home
from rlaunch.runs.rundir import RunDir

_LINE_STYLES = {"+": "green", "-": "red", "@": "cyan"}
Run = Annotated[
    str, typer.Argument(metavar="RUN", autocompletion=options.complete_run, help="A run's name or directory.")
]


def _changed(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [first.get(key), second.get(key)] for key in sorted({*first, *second})}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _facts(run: RunDir, snapshot: Snapshot | None) -> dict[str, dict[str, Any]]:
    manifest, profile = run.manifest(), stored_profile(run)
    settings, launch = public_settings(profile), manifest.launches[-1]
    for process in settings["processes"].values():
        del process["command"]
    others = {f"{name} in {python}": v for python, some in launch.other_pythons.items() for name, v in some.items()}
    origins = {"python": launch.python, "--from": manifest.source, "--after": manifest.after_dir}
    return {
        "settings": flatten(settings) | origins,
        "command": {name: shlex.join(split_command(one.command)) for name, one in profile.processes.items()},
        "variables": manifest.variables,
        "packages": launch.packages | others,
        "code": {"digest": manifest.code, "commit": snapshot.code.commit if snapshot else None},
    }


def _lines(snapshot: Snapshot | None, name: str) -> list[str] | None:
    """None for a file that cannot be shown, or that may hold secrets."""
    if snapshot is None or name not in snapshot.code.hashes:
        return []
    content = None if name in snapshot.code.private else snapshot.find(name)
    return None if content is None else content.decode(errors="replace").splitlines()


def _patches(runs: list[RunDir], snapshots: list[Snapshot | None]) -> Iterator[tuple[str, str]]:
    for name in _changed(*(one.code.hashes if one else {} for one in snapshots)):
        first, second = (_lines(one, name) for one in snapshots)
        if first is None or second is None:
            yield name, f"{name} differs. It is not shown, being private, too large or no longer kept."
            continue
        lines = difflib.unified_diff(first, second, f"{runs[0].name}/{name}", f"{runs[1].name}/{name}", lineterm="")
        yield name, "\n".join(lines) or f"{name} is empty and in one run only, or differs in its line ends."
    for name, (one, other) in _changed(*(one.code.links if one else {} for one in snapshots)).items():
        yield name, f"{name} links to {one or 'nothing'} in {runs[0].name}, and to {other or 'nothing'} in the other."


def _shown(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) and value else json.dumps(value)


def diff(first: Run, second: Run, as_json: options.Json = False) -> None:
    """Show how two runs differ: in settings, command, variables, packages and code.

    \b
    Example:
      rlaunch diff ppo-3 ppo-3-rerun
    """
    runs = [home.find_run(first), home.find_run(second)]
    snapshots = [Snapshot.open(kept[-1]) if (kept := tracking.versions(run)) else None for run in runs]
    ours, theirs = map(_facts, runs, snapshots)
    sections, files = {title: _changed(ours[title], theirs[title]) for title in ours}, dict(_patches(runs, snapshots))
    if as_json:
        output.print_json({"runs": [run.name for run in runs], **sections, "files": files})
        return
    console = output.console()
    for title, changes in sections.items():
        if changes:
            table = output.table(title.capitalize(), runs[0].name, runs[1].name)
            for key, values in changes.items():
                table.add_row(key, *map(_shown, values))
            console.print(table)
            console.print()
    for line in "\n".join(files.values()).splitlines():
        console.print(line, style=_LINE_STYLES.get(line[:1]), soft_wrap=True)
    for run in runs:
        if len(kept := tracking.versions(run)) > 1:
            output.note(f"{run.name} has had {len(kept)} versions of its code, and the last is compared.")
    if not files and not any(sections.values()):
        print(f"{runs[0].name} and {runs[1].name} have the same settings, command, variables, packages and code.")
