"""Writes reference.md from the commands' help and the text under each profile key. A test checks that it is current."""

import ast
import inspect
import itertools
import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec
import typer

from rlaunch.cli.app import make_app
from rlaunch.config.schema import Profile

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference

This page lists every command, flag and profile key. [Commands](commands.md) has what all commands have in common, and
[Profiles](profiles.md) explains the file. `python docs/make_reference.py` makes this page from the code.
"""
SHARED_FROM = 3  # a flag of this many commands is described once


def _table(heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) + "\n"


def _flags(command: Any) -> dict[tuple[str, str], str]:
    """Each flag's long name, by its row in a table."""
    flags = {}
    for flag in command.params:
        if flag.opts[0].startswith("-") and not flag.hidden:
            value = "" if flag.is_flag else f" {flag.metavar or flag.name.rpartition('_')[2].upper()}"
            default = "" if flag.is_flag or flag.default is None else f" The default is {flag.default}."
            flags[f"`{', '.join(flag.opts)}{value}`", (flag.help or "") + default] = flag.opts[0]
    return flags


def _commands() -> Iterator[str]:
    commands: dict[str, Any] = typer.main.get_command(make_app()).commands  # type: ignore[attr-defined]
    commands = {name: command for name, command in commands.items() if not command.hidden}
    uses = Counter(row for command in commands.values() for row in _flags(command))
    shared = sorted(row for row, count in uses.items() if count >= SHARED_FROM)
    yield "## Flags that several commands share\n"
    yield _table(("Flag", "Effect"), shared)
    yield "## Commands\n"
    for name, command in commands.items():
        arguments = [it for it in command.params if not it.opts[0].startswith("-")]
        words = [(it.metavar or it.name.upper(), it.required) for it in arguments]
        yield (
            "### `" + " ".join([name, *(word if needed else f"[{word.strip('[]')}]" for word, needed in words)]) + "`\n"
        )
        text, flags = command.help.partition("\b")[0], _flags(command)
        also = [f"`{flag}`" for row, flag in flags.items() if row in shared]
        yield (
            textwrap.fill(
                " ".join(text.split()) + f" Its shared flags are {', '.join(also)}." * bool(also),
                120,
                break_on_hyphens=False,
            )
            + "\n"
        )
        if own := [row for row in flags if row not in shared]:
            yield _table(("Flag", "Effect"), own)


def _descriptions(section: type) -> dict[str, str]:
    ours = [kind for kind in reversed(section.__mro__) if kind.__module__.startswith("rlaunch")]
    body = [line for kind in ours for line in ast.parse(inspect.getsource(kind)).body[0].body]  # type: ignore[attr-defined]
    return {
        ast.unparse(field.target): " ".join(text.value.value.split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def _parts(kind: Any) -> Iterator[Any]:
    yield kind
    for part in get_args(kind):
        yield from _parts(part)


def _keys(section: type, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    described = _descriptions(section)
    for field in msgspec.structs.fields(section):
        key, parts = prefix + field.name, list(_parts(field.type))
        inner = next((it for it in parts if isinstance(it, type) and issubclass(it, msgspec.Struct)), None)
        if inner is None or field.name in described:
            is_plain = isinstance(field.default, bool | int | float | str | tuple) and field.default not in ("", ())
            default = f"`{json.dumps(msgspec.to_builtins(field.default))}`".replace('"', "") if is_plain else ""
            text = described.get(field.name, "")
            choices = [choice for it in parts if get_origin(it) is Literal for choice in get_args(it)]
            if len(choices) > 1 and not all(f"`{choice}`" in text for choice in choices):
                text += f" It is one of {', '.join(f'`{choice}`' for choice in choices)}."
            yield f"`{key}`", default.replace(".0`", "`"), text.strip()
        if inner:
            yield from _keys(inner, key + {dict: ".NAME.", tuple: "[]."}.get(get_origin(field.type), "."))


def profile_keys() -> list[tuple[str, str, str]]:
    return list(_keys(Profile))


def _profile() -> Iterator[str]:
    yield "## Profile keys\n"
    yield "A number may be written as `2e6` or `500k`. A time is in seconds, or is written as `90m` or `8h`.\n"
    sections: dict[str, list[tuple[str, str, str]]] = {}
    rows = profile_keys()
    parents = {row[0].strip("`").partition(".")[0] for row in rows if "." in row[0]}
    for row in rows:
        first = row[0].strip("`").partition(".")[0]
        sections.setdefault(f"`{first}`" if first in parents else "The whole run", []).append(row)
    for title, rows in sections.items():
        yield f"### {title}\n"
        yield _table(("Key", "Default", "Meaning"), rows)


def page() -> str:
    return "\n".join([INTRODUCTION, *_commands(), *_profile()])


if __name__ == "__main__":
    PAGE.write_text(page())
