"""Printing text that others wrote."""

import io
import json
import math
import sys

from rich.text import Text

from rlaunch.cli import output

HOSTILE = "a\x1b]0;title\x07b\x1b[2Jc\x9b2Jd\re\x08f\u202eg"
SHOWN = "a]0;titleb[2Jc2Jdefg"


def test_print_and_the_console_drop_control_characters_but_keep_their_own_colours(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.TextIOWrapper(io.BytesIO(), "utf-8", newline="", write_through=True))
    output.guard_streams()
    print(HOSTILE, "\udcff", end="\r\n")
    table = output.table("h")
    table.add_row(Text(HOSTILE, "red"))
    output.PrintableConsole(force_terminal=True, color_system="standard", no_color=False).print(table)
    written = sys.stdout.buffer.getvalue().decode()
    assert written.startswith(f"{SHOWN} ?\r\n") and f"\x1b[31m{SHOWN}\x1b[0m" in written


def test_json_has_null_for_numbers_that_are_not_finite(capsys):
    output.print_json({"curve": [(1, math.nan), (2, -math.inf)], "name": HOSTILE, "mean": 1.5})
    printed = capsys.readouterr().out
    assert json.loads(printed) == {"curve": [[1, None], [2, None]], "name": HOSTILE, "mean": 1.5}
    assert printed.replace("\n", "").isprintable()
