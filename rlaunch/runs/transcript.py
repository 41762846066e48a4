"""A program's terminal output as lines of text, with the lines that it redraws kept apart from the settled ones."""

import codecs
import re

from rlaunch.common.printable import printable

MAX_REDRAWN_ROWS = 100
MAX_LINE_LENGTH = 100_000  # a longer line is broken before more is added to it
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_MOVES = r"\x1b\[(?:\d{0,4}[ABEFGJK]|\?25[hl])"
_MOVE = re.compile(rf"(\r|\x08+|{_MOVES})")
_OTHER_SEQUENCE = re.compile(
    rf"(?=\x1b)(?!{_MOVES})\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
)
_CUT_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]{0,64}|[\]P_^][^\x07\x1b\n]{0,2048}\x1b?|[ -/])?\Z")


class Transcript:
    """Follows the cursor from row to row, as progress bars move it. Text after a return replaces its whole row."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._cut_sequence = ""
        self._rows, self._row = [""], 0
        self._has_returned = False
        self._redrawn_rows = 1  # how many of the last rows the program may go back to
        self._cursor_is_hidden = False

    def feed(self, output: bytes) -> None:
        text = self._cut_sequence + self._decoder.decode(output)
        cut = _CUT_SEQUENCE.search(text, max(len(text) - 4096, 0))
        text, self._cut_sequence = (text[: cut.start()], cut[0]) if cut else (text, "")
        for index, piece in enumerate(_MOVE.split(_OTHER_SEQUENCE.sub("", text))):
            if index % 2:
                self._move(piece)
            elif piece:
                self._write(printable(piece))

    def _write(self, text: str) -> None:
        for index, line in enumerate(text.split("\n")):
            if index or (line and not self._has_returned and len(self._rows[self._row]) > MAX_LINE_LENGTH):
                self._go_down()
            if line:
                self._rows[self._row] = line if self._has_returned else self._rows[self._row] + line
                self._has_returned = False

    def _go_down(self) -> None:
        self._row, self._has_returned = self._row + 1, True
        if self._row == len(self._rows):
            self._rows.append("")

    def _go_up(self, count: int) -> None:
        self._rows[:0] = [""] * (count - self._row)  # in place of rows that were taken already
        self._row = max(self._row - count, len(self._rows) - MAX_REDRAWN_ROWS, 0)
        self._redrawn_rows = len(self._rows) - self._row

    def _move(self, code: str) -> None:
        kind, argument = code[-1], code[2:-1]
        if kind == "\b":
            self._rows[self._row] = self._rows[self._row][: -len(code)]
        elif code in (_HIDE_CURSOR, _SHOW_CURSOR):  # a display of several rows hides it while it lasts
            self._cursor_is_hidden = code == _HIDE_CURSOR
            self._redrawn_rows = MAX_REDRAWN_ROWS if self._cursor_is_hidden else 1
        elif kind in "AF":
            self._go_up(min(int(argument or 1), MAX_REDRAWN_ROWS))
        elif kind in "BE":
            for _ in range(min(int(argument or 1), len(self._rows) - 1 - self._row)):
                self._go_down()
        elif kind in "JK" and (self._has_returned or (kind == "K" and argument in ("1", "2"))):
            self._rows[self._row] = ""
        if kind == "J":
            del self._rows[self._row + 1 :]
        self._has_returned |= kind in "\rFG"

    def take_settled(self, is_quiet: bool = False) -> list[str]:
        """The lines that will not change again. A quiet program is not halfway through a redraw."""
        if is_quiet and not self._cursor_is_hidden:
            self._redrawn_rows = 1
        count = max(min(self._row, len(self._rows) - self._redrawn_rows), 0)
        settled, self._rows, self._row = self._rows[:count], self._rows[count:], self._row - count
        return settled

    def unsettled(self) -> list[str]:
        """Progress bars, a prompt, or the start of a line."""
        filled = (index + 1 for index, row in enumerate(self._rows) if row.strip())
        return self._rows[: max(filled, default=0)]

    def take_all(self) -> list[str]:
        self._redrawn_rows = 1
        lines = self.take_settled() + self.unsettled()
        self._rows, self._row = [""], 0
        return lines
