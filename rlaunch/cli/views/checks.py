"""What `doctor` found."""

from collections.abc import Sequence

from rich.text import Text

from rlaunch.cli import output
from rlaunch.cli.views.status import state_text
from rlaunch.doctor.check import Check, ok

INDENT = " " * 5
PROMPT_ROWS = 2  # the command that was typed, and the next prompt


def _line(check: Check) -> Text:
    return Text.assemble(state_text(check.status), INDENT[len(check.status) :], f"{check.name}: {check.detail}")


def _rows(check: Check, width: int) -> list[Text]:
    """Wrapped between words. The fix is left to the terminal to wrap, so that it can be copied whole."""
    line = _line(check)
    first, *rest = line[len(INDENT) :].wrap(output.console(), max(width - len(INDENT), 20))
    fix = [Text(f"{INDENT}fix: {check.fix}", "cyan")] if check.fix else []
    rows = [line[: len(INDENT)] + first, *(Text(INDENT) + row for row in rest), *fix]
    for row in rows:
        row.rstrip()
    return rows


def _with_processes_together(checks: Sequence[Check]) -> list[Check]:
    healthy = [check for check in checks if check.status == "ok" and check.name.startswith("process ")]
    if len(healthy) < 2:
        return list(checks)
    together = ok("processes", ", ".join(check.name.removeprefix("process ") for check in healthy))
    return [together if check is healthy[0] else check for check in checks if check not in healthy[1:]]


def fitted_rows(checks: Sequence[Check], width: int, height: int) -> list[Text]:
    """Checks that passed are shortened until all fits, the last ones first. The others are always whole."""
    rows = [row for check in checks for row in _rows(check, width)]
    if len(rows) <= height:
        return rows
    checks = _with_processes_together(checks)
    blocks = [_rows(check, width) for check in checks]
    passed = [index for index, check in enumerate(checks) if check.status == "ok"][::-1]
    for index in passed:
        if sum(map(len, blocks)) >= height and len(blocks[index]) > 1:
            blocks[index] = [output.fitted(_line(checks[index]), width)]
    names: list[str] = []
    for index in passed:
        if sum(map(len, blocks)) + bool(names) >= height:
            blocks[index] = []
            names.insert(0, checks[index].name)
    rest = [output.fitted(_line(ok(f"{len(names)} more", ", ".join(names))), width)] if names else []
    hint = [Text("--verbose shows every check in full.", "dim")] if passed else []
    return [*(row for block in blocks for row in block), *rest, *hint]


def show(subject: str, checks: Sequence[Check], verbose: bool) -> None:
    console = output.console()
    if verbose or not console.is_terminal:
        rows = [row for check in checks for row in _rows(check, console.width)]
    else:
        rows = fitted_rows(checks, console.width, console.height - 1 - PROMPT_ROWS)
    console.print(Text("\n").join([Text(f"Checked {subject}", "bold"), *rows]), soft_wrap=True)
