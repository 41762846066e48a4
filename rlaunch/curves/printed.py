"""Numbers that a script prints: the matches of `metrics.pattern`, and the tables of Stable-Baselines3 and its kin.

A log is bounded, so they are picked out as it is written, and kept beside it as JSON lines.
"""

import codecs
import json
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlaunch.curves.settings import stored_settings
from rlaunch.runs.files import replacing
from rlaunch.runs.logs import LogWriter, older_part
from rlaunch.runs.rundir import RunDir

TAG = "printed/return"
STEP, TIME, RESTART, EARLIER = "_printed_step", "_timestamp", "_restart", "_earlier"
# A pattern is tried on this much at once, since a careless one takes quadratic time.
SPAN = 2000
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_LINE_END = re.compile(r"(\r*\n|\r(?=[^\r\n]))")
_SUPERVISOR_LINE = re.compile(r"\[rlaunch [-\d]+ [:\d]+\] ")
_TABLE_ROW = re.compile(r"\| ( *)([^|]*?) *\| *([^|]*?) *\| *")


def _number(text: str | None) -> float | None:
    """Thousands may be set apart, as in 12,500."""
    with suppress(ValueError):
        return float(re.sub(r",(?=\d{3}(?!\d))", "", (text or "").strip().rstrip(",;.")))
    return None


class PrintedRows:
    def __init__(self, pattern: str | None) -> None:
        self._pattern = re.compile(pattern) if pattern else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._rest, self._searched = "", 0
        self._table: dict[str, float] = {}
        self._section, self._has_values = "", False
        self._drawn: list[dict[str, Any]] = []

    def _matches(self, line: str, is_whole: bool) -> Iterator[dict[str, Any]]:
        """A long line is searched in spans that overlap by half, so that no match is cut."""
        while self._pattern and (self._searched < len(line) if is_whole else self._searched + SPAN < len(line)):
            end = self._searched + SPAN
            self._searched, start = end - SPAN // 2 if end < len(line) else end, self._searched
            for match in self._pattern.finditer(line, start, end):
                if match.end() == end < len(line) and match.start() > start + SPAN // 2:
                    self._searched = match.start()
                    break
                self._searched = max(self._searched, match.end())
                if (step := _number(match["step"])) is not None and (value := _number(match["value"])) is not None:
                    self._has_values = True
                    yield {STEP: step, TAG: value}

    def _table_row(self, line: str) -> dict[str, float] | None:
        """The table that this line ends, if it does."""
        if row := line.startswith("| ") and len(line) < SPAN and _TABLE_ROW.fullmatch(line):
            indent, name, value = row.groups()
            if name.endswith("/") and not value:
                self._section = name
            elif (parsed := _number(value)) is not None:
                self._table[self._section + name if 0 < len(indent) < 5 else name] = parsed
        elif line.startswith("-----") and not line.strip("- "):
            table, self._table, self._section = self._table, {}, ""
            return table
        return None

    def feed(self, output: bytes) -> Iterator[dict[str, Any]]:
        *parts, self._rest = _LINE_END.split(_ESCAPE.sub("", self._rest + self._decoder.decode(output)))
        for line, end in zip(parts[::2], parts[1::2], strict=True):
            if line.startswith("[rlaunch ") and _SUPERVISOR_LINE.match(line):
                yield from [{RESTART: 1}] if self._has_values else []
                self._has_values = False
            elif line[:1] in "|-" and (table := self._table_row(line)):
                self._has_values = True
                yield table
            elif self._pattern and (len(line) > SPAN or self._pattern.search(line)):
                rows = list(self._matches(line, is_whole=True))
                yield from rows if rows != self._drawn else ()  # a progress bar is drawn many times
                self._drawn = rows if end == "\r" else []
            self._searched = 0
        if len(self._rest) > 4 * SPAN:
            yield from self._matches(self._rest, is_whole=False)
            cut = min(self._searched or len(self._rest), len(self._rest) - SPAN)
            self._rest, self._searched = self._rest[cut:], max(self._searched - cut, 0)


def values_file(run: RunDir, process: str, pattern: str | None) -> Path:
    """Each pattern has its own, which starts with what the log held when the pattern was given."""
    return run.printed_values(process, f"{zlib.crc32((pattern or '').encode(errors='replace')):08x}")


def search_log(run: RunDir, process: str, pattern: str | None) -> None:
    """Pick the values out of a log that was written without this pattern. Their times are spread over the run."""
    path, log, reader = values_file(run, process, pattern), run.log(process), PrintedRows(pattern)
    if path.exists() or not log.exists():
        return
    output = b"".join(part.read_bytes() for part in (older_part(log), log) if part.exists()) + b"\n"
    rows = [row for at in range(0, len(output), 2**16) for row in reader.feed(output[at : at + 2**16])]
    start = run.manifest().launches[0].time
    gap = max(log.stat().st_mtime - start, 0.001) / max(len(rows), 1)
    with replacing(path) as file:
        file.writelines(_line(row | {TIME: start + gap * at, EARLIER: 1}) for at, row in enumerate(rows, 1))


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


class ScriptLogWriter(LogWriter):
    def __init__(self, run: RunDir, process: str) -> None:
        super().__init__(run.log(process))
        pattern = stored_settings(run).pattern
        with suppress(OSError):
            search_log(run, process, pattern)
        self._rows, self._values = PrintedRows(pattern), values_file(run, process, pattern)

    def write(self, output: bytes) -> None:
        super().write(output)
        if values := b"".join(_line(row | {TIME: time.time()}) for row in self._rows.feed(output)):
            with suppress(OSError), self._values.open("ab") as file:
                file.write(values)


def open_log(run: RunDir, process: str) -> LogWriter:
    return LogWriter(run.log(process)) if run.manifest().built_in else ScriptLogWriter(run, process)
