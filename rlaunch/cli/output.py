"""Printing. Markup is off everywhere, so that users' text stays text."""

import json
import sys
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

STATE_STYLES = {
    "running": "green", "finished": "blue", "failed": "bold red", "stalled": "bold yellow",
    "debugging": "bold magenta", "restarting": "yellow", "stopped": "dim",
    "ok": "green", "warn": "yellow", "fail": "bold red",
}  # fmt: skip


@cache
def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    is_piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=1000 if is_piped else None)


def table(*headers: str, numeric: tuple[str, ...] = ()) -> "Table":
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        result.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    return result


def print_json(value: Any) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def note(message: str) -> None:
    console(stderr=True).print(message, style="yellow", soft_wrap=True)


def fail(message: str, status: int) -> NoReturn:
    if "--json" in sys.argv:
        print_json({"error": message})
    console(stderr=True).print(f"error: {message}", style="red", soft_wrap=True)
    sys.exit(status)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
