"""Titled sections that share their borders, where a box around each would cost a small screen a third of its rows."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rich.text import Text

from rlaunch.common.printable import printable

BORDER_STYLE = "dim"
SIDE_COLUMNS = 4  # a border and a space on each side
DIVIDER_COLUMNS = 3
_ASCII = str.maketrans(
    dict.fromkeys("╭╮╰╯├┤┬┴┼", "+")
    | dict(zip("─│━●·…▁▂▃▄▅▆▇█", "-|=*-~__..--##", strict=True))
    | dict.fromkeys(map(chr, range(0x2801, 0x2900)), "*")
)


class Section(NamedTuple):
    title: Text
    lines: Sequence[Text]
    width: int
    remark: str = ""  # at the right end of the title's line


def fitted(line: Text, width: int) -> Text:
    """Exactly one row of this width."""
    line = line.copy()
    if not line.plain.isprintable():
        line.plain = printable(line.plain).replace("\n", " ").expandtabs()
    line.truncate(max(width, 0), overflow="ellipsis" if width > 0 else "crop", pad=True)
    return Text().append_text(line)


def _dividers(band: Sequence[Section]) -> set[int]:
    return {end - 2 for end in accumulate(section.width + DIVIDER_COLUMNS for section in band[:-1])}


def _rule(width: int, above: Sequence[Section], below: Sequence[Section]) -> Text:
    """The border between two bands, with the titles of the lower."""
    up, down = _dividers(above), _dividers(below)
    bare = "".join("─┴┬┼"[(x in up) + 2 * (x in down)] for x in range(width))
    rule, start = Text(), 0
    for section in below:
        title = fitted(section.title, min(section.title.cell_len, section.width - 2))
        remark = fitted(
            Text(section.remark), max(min(Text(section.remark).cell_len, section.width - title.cell_len - 6), 0)
        )
        remark = Text.assemble(" ", remark, " ") if remark.cell_len > 3 else Text()
        end = start + section.width - remark.cell_len
        rule.append(bare[rule.cell_len : start], BORDER_STYLE).append_text(Text.assemble(" ", title, " "))
        rule.append(bare[rule.cell_len : end], BORDER_STYLE).append_text(remark)
        start += section.width + DIVIDER_COLUMNS
    return rule.append(bare[rule.cell_len :], BORDER_STYLE)


def _edged(line: Text, left: str, right: str) -> Text:
    return Text.assemble((left, BORDER_STYLE), line, (right, BORDER_STYLE))


def draw(bands: Sequence[Sequence[Section]], width: int, footer: Text, boxed: bool, ascii_only: bool) -> Text:
    """Each band is a row of sections that are `width` wide together. A box adds its sides, and a row for `footer`."""
    rows: list[Text] = []
    for index, band in enumerate(bands):
        rule = _rule(width, bands[index - 1] if index else [], band)
        if boxed:
            rows.append(_edged(rule, *(("├─", "─┤") if index else ("╭─", "─╮"))))
        else:
            rows.append(_edged(rule, "─", "─"))
        for row in range(max(len(section.lines) for section in band)):
            cells = (fitted(it.lines[row] if row < len(it.lines) else Text(), it.width) for it in band)
            line = Text.assemble((" │ ", BORDER_STYLE)).join(cells)
            rows.append(_edged(line, "│ ", " │") if boxed else _edged(line, " ", " "))
    if boxed:
        bottom = _rule(width, bands[-1], [Section(footer, [], width)] if footer else [])
        rows.append(_edged(bottom, "╰─", "─╯"))
    picture = Text("\n", no_wrap=True, overflow="crop").join(rows)
    if ascii_only:
        picture.plain = picture.plain.translate(_ASCII)
    return picture


def columns(rows: Sequence[Sequence[str | Text]], numeric: Sequence[int]) -> list[Text]:
    """Rows whose cells line up, those at the `numeric` positions to the right. Empty columns take no room."""
    cells = [[Text.assemble(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        for index, cell in enumerate(row):
            (cell.pad_left if index in numeric else cell.pad_right)(widths[index] - cell.cell_len)
    return [Text("  ").join(cell for cell in row if cell) for row in cells]
