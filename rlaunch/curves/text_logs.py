"""Readers for CSV and JSON lines, and the choice of the column that counts steps."""

import codecs
import csv
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from operator import gt, lt
from typing import Any

from rlaunch.common.errors import some
from rlaunch.curves import tags
from rlaunch.curves.store import Table

Row = dict[str, Any]
Column = Sequence[float | None]
# By label, and then by name. A label sets rows apart, as `split` does in `step,split,return`. Most rows have none.
Columns = dict[str, dict[str, Column]]

ROW_NUMBER = "_row"
_LABELS = ("split", "mode", "agent", "policy", "player", "algo", "algorithm", "seed")
_LABELS_IF_EVALUATION = ("phase", "stage", "type", "kind", "set")
_NAMES_OF_A_VALUE = ("tag", "metric", "name", "key")
_SPECIAL = {*_LABELS, *_LABELS_IF_EVALUATION, "value"}
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_WRAPPED = re.compile(r"(?:(?:tensor|array|np\.\w+)\(\[?|\[)([^,()\[\]]+)\]?(?:, \w+=.*)?[)\]]")  # tensor(1.5)
_ACCOUNTANTS_MINUS = re.compile(r"\(([\d.,]*\d)\)|([\d.,]*\d)-")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?(?:0,\d+|[\d.]+,(?:\d\d?|\d{4,})|\d{4,},\d+|\d+\.[\d.]+,\d+)(?:[eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+\u2212]?(?:0\.\d+|[\d,]+\.(?:\d\d?|\d{4,})|\d+,[\d,]+\.\d+)(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+(?:\.\d+)?")
_SWAP_MARKS = str.maketrans(",.", ".,")
csv.field_size_limit(2**31 - 1)  # RLlib writes whole histories into one cell


def number(text: str, decimal_comma: bool = False) -> float | None:
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if negative := _ACCOUNTANTS_MINUS.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if decimal_comma:
        swapped = text.translate(_SWAP_MARKS)
        text = swapped if "," in text or _GROUPED.fullmatch(swapped) else text
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1]
    try:
        return float(re.sub(r"[^-+.\d]", "", text) if _GROUPED.fullmatch(text) else text)
    except ValueError:
        return None


def _flat(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if type(value) is not dict:
            yield prefix + name, value
        elif "_type" not in value and name != "config":  # wandb's pictures and histograms, and RLlib's settings
            yield from _flat(value, f"{prefix}{name}/")


def _label(row: Row) -> str:
    parts = []
    for name, value in row.items():
        if name.lower() in _LABELS and value not in (None, ""):
            parts.append(
                value if isinstance(value, str) else f"{name}={value:g}" if type(value) is float else f"{name}={value}"
            )
        elif name.lower() in _LABELS_IF_EVALUATION and isinstance(value, str) and tags.is_evaluation(value):
            parts.append(value)
    return " ".join(parts)


def columns_of(rows: Iterable[Row]) -> Columns:
    labelled: dict[str, list[Row]] = {}
    for row in rows:
        if "value" in row and (key := next((key for key in _NAMES_OF_A_VALUE if type(row.get(key)) is str), None)):
            row[row.pop(key)] = row.pop("value")
        numbers = {}
        for name, value in _flat(row):
            if type(value) is float or (type(value) is int and abs(value) < 1e300):
                numbers[name] = float(value)
            elif type(value) is str and len(value) < 40 and (parsed := number(value)) is not None:
                numbers[name] = parsed
        if numbers:
            labelled.setdefault(_label(row), []).append(numbers)
    return {
        label: {name: [row.get(name) for row in own] for name in dict.fromkeys(name for row in own for name in row)}
        for label, own in labelled.items()
    }


def _lines(data: bytes, table: Table, is_whole: bool) -> list[str]:
    """With their ends. A last line that has none is still being written, unless the file `is_whole`."""
    if table.encoding is None:
        table.encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(data[:2], "utf-8")
    lines = _LINE.findall(codecs.getincrementaldecoder(table.encoding)(_errors(table)).decode(data))
    return lines if is_whole or not lines or lines[-1][-1] in "\r\n" else lines[:-1]


def _errors(table: Table) -> str:
    return "surrogateescape" if table.encoding == "utf-8" else "surrogatepass"


def _size(lines: Sequence[str], table: Table) -> int:
    return len("".join(lines).encode(table.encoding or "utf-8", _errors(table)))


def read_json_lines(data: bytes, table: Table, is_whole: bool) -> tuple[int, list[Row]]:
    """How many bytes the whole lines take, and their objects."""
    lines, rows = _lines(data, table, is_whole), []
    for line in lines:
        with suppress(ValueError, RecursionError):
            if type(row := json.loads(line.strip("\ufeff[], \t\r\n"))) is dict:
                rows.append(row)
    return _size(lines, table), rows


def _cells(line: str, separator: str) -> list[str]:
    return [
        cell.strip() for cell in next(csv.reader([line.strip("\r\n")], delimiter=separator, skipinitialspace=True), [])
    ]


def _find_header(lines: Sequence[str], table: Table) -> int:
    """The header is the last line of names above the first numbers, unless one above it has as many: then that one is,
    and this gives their units. Returns how many lines come before the numbers, or 0."""
    header: list[str] = []
    separator = ","
    for at, line in enumerate(lines):
        cells = list(filter(None, _cells(line, separator)))
        has_numbers = any(number(cell, True) is not None or number(cell) is not None for cell in cells)
        if has_numbers and sum(map(bool, header)) >= min(len(cells), 2):
            table.separator, table.header = separator, header
            return at
        line = line.lstrip("\ufeff").removeprefix("# ")  # as numpy.savetxt writes it
        unquoted = re.sub(r'"[^"]*"', "", line)
        own = max(",;\t|", key=unquoted.count) if re.search(r"[,;\t|]", unquoted) else " "
        names = _cells(line, own)
        are_units = (own, len(names)) == (separator, len(header)) and all(header[1:]) and own != " "
        if any(names) and not are_units and all(number(name) is None for name in names) and line[0] != "#":
            separator, header = own, names
    return 0


def _whole_rows(lines: list[str], separator: str) -> tuple[int, list[list[str]]]:
    """How many lines make whole rows, and those rows. A quoted cell may span lines, and so be half written."""
    reader, rows, count = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True), [], 0
    for row in reader:
        if reader.line_num <= len(lines):
            count = reader.line_num
            rows.append(row)
    return count, rows


def _numbers(cells: Sequence[str], decimal_comma: bool) -> Column:
    if not decimal_comma:
        with suppress(ValueError):
            return list(map(float, cells))
    return [number(cell, decimal_comma) if cell else None for cell in cells]


def _irregular_rows(rows: Iterable[list[str]], table: Table) -> Iterator[Row]:
    for cells in rows:
        values = _numbers(cells, bool(table.decimal_comma))
        if all(value is None for value in values):
            if {cell.strip() for cell in cells} & set(filter(None, table.header)):
                table.header = [cell.strip() for cell in cells]  # a script that appends has started again
        elif not any(cells[len(table.header) :]):  # or else a torn line has run into the next
            row = zip(table.header, cells, values, strict=False)
            yield {name: cell.strip() if value is None else value for name, cell, value in row if name and cell}


def read_csv(data: bytes, table: Table, is_whole: bool) -> tuple[int, Columns]:
    """How many bytes the whole rows take, and their columns."""
    lines = _lines(data, table, is_whole)
    skipped = 0 if table.header else _find_header(lines, table)
    if not table.header:
        return 0, {}
    count, rows = _whole_rows(lines[skipped:], table.separator)
    if rows and lines[skipped + count - 1][-1] not in "\r\n" and len(rows[-1]) < len(table.header):
        count, rows = count - 1, rows[:-1]
    size, rows = _size(lines[: skipped + count], table), list(filter(None, rows))
    if table.decimal_comma is None:
        cells = [cell.strip() for row in rows for cell in row if "," in cell or "." in cell]
        if any(map(_DECIMAL_POINT.fullmatch, cells)):
            table.decimal_comma = False
        elif any(map(_DECIMAL_COMMA.fullmatch, cells)) or (table.separator == ";" and any("," in c for c in cells)):
            table.decimal_comma = True
    if set(map(len, rows)) == {len(table.header)} and not _SPECIAL & set(map(str.lower, table.header)):
        texts = dict(zip(table.header, zip(*rows, strict=True), strict=True))
        if set(filter(None, table.header)).isdisjoint(row[0] for row in rows):
            columns = {name: _numbers(own, bool(table.decimal_comma)) for name, own in texts.items() if name}
            return size, {"": {name: own for name, own in columns.items() if own.count(None) < len(own)}}
    return size, columns_of(_irregular_rows(rows, table))


def note_columns(columns: dict[str, Column], table: Table) -> None:
    """Learn the names, and how often each column that may be the step has risen and fallen."""
    for name, column in columns.items():
        if name not in table.columns:
            table.columns[name] = tags.step_rank(name)
        if (rank := table.columns[name]) is not None and rank > 0:
            rises, falls, last = table.trends.get(name, (0, 0, None))
            values = [value for value in (last, *column) if value is not None and math.isfinite(value)]
            rises, falls = rises + sum(map(lt, values, values[1:])), falls + sum(map(gt, values, values[1:]))
            table.trends[name] = rises, falls, values[-1] if values else None


def choose_step(table: Table, asked: str | None, is_wanted: bool) -> tuple[str | None, str | None]:
    """The column that counts steps, or else why there is none. A log that `is_wanted` can count its rows."""
    if asked and (found := tags.find(asked, table.columns)):
        return found, None
    order = {}
    for name, rank in table.columns.items():
        rises, falls, _ = table.trends.get(name, (1, 0, None))
        if rank is not None and (falls < 2 or 4 * falls <= rises):  # `steps` may be an episode's length
            order[name] = not rises or 4 * falls > rises, rank
    best = [name for name in order if order[name] == min(order.values())]
    if len(best) == 1:
        return best[0], None
    if best:
        return None, f"its step could be {' or '.join(best)}"
    if is_wanted or tags.return_candidates(table.columns):
        return ROW_NUMBER, None
    return None, f"none of its columns is plainly a step: {some(list(table.columns))}"


def steps_of(columns: dict[str, Column], table: Table) -> list[int]:
    """A row without a step has that of the row before."""
    count = len(next(iter(columns.values())))
    column = columns.get(table.step or "", [None] * count)
    if table.step == ROW_NUMBER:
        column = range(table.last_step + 1, table.last_step + 1 + count)
    try:
        steps = list(map(int, column))  # type: ignore[arg-type]
        if not -(2**62) < min(steps) <= max(steps) < 2**62:
            raise OverflowError
    except (TypeError, ValueError, OverflowError):
        steps = []
        for value in column:
            table.last_step = int(value) if value is not None and abs(value) < 2**62 else table.last_step
            steps.append(table.last_step)
    table.last_step = steps[-1]
    return steps
