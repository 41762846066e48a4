"""A comparison's tables as text cells, and as Markdown, LaTeX and CSV."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from msgspec.structs import asdict

from rlaunch.results.comparison import FULL_LENGTH, RETURN, Comparison, Group

_SCALE_SOURCES = {
    "given": "by the given range",
    "reference": "by the published reference scores",
    "observed": "from the worst start to the best finish among these runs",
}
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "]": "{]}", "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}  # fmt: skip


@dataclass(frozen=True)
class Table:
    """The first `names` columns say what a row is of, and the rest hold its figures."""

    headers: list[str]
    rows: list[list[str]]
    names: int
    caption: str


def spoken(metric: str) -> str:
    """A script's tag stays as it was logged."""
    return metric if "/" in metric else metric.replace("_", " ")


def _decimals(values: Sequence[float | None]) -> int:
    """Two, or as many as give the largest value three digits."""
    largest = max((abs(value) for value in values if value and math.isfinite(value)), default=1)
    return max(2, 2 - math.floor(math.log10(largest)))


def _number(value: float | None, decimals: int = 2) -> str:
    if value is None or math.isnan(value):
        return "-" if value is None else "NaN"
    return f"{value:.2e}" if abs(value) >= 1e13 or decimals > 6 else f"{value:,.{decimals}f}"


def _duration(seconds: float | None) -> str:
    if seconds is None or not math.isfinite(seconds):
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def window_text(comparison: Comparison) -> str:
    """What a script's value is a mean of. Empty where nothing was averaged here."""
    windows = {run.window for run in comparison.runs if run.final_value is not None}
    if windows <= {1}:
        return ""
    return f"the last {' or '.join(map(str, sorted(windows - {1})))} logged values"


def _protocols(groups: Sequence[Group]) -> list[str]:
    labels = defaultdict(list)
    for group in groups:
        labels[group.protocol].append(group.label)
    whose = {protocol: f" of {' and '.join(own)}" * (len(labels) > 1) for protocol, own in labels.items()}
    return [f"The protocol{whose[protocol]}: {protocol}." for protocol in labels if protocol]


def _counted(comparison: Comparison) -> str:
    return "seeds" if any(group.seeds < len(group.runs) for group in comparison.groups) else "runs"


def settings_table(comparison: Comparison) -> Table:
    """A row for each setting on each task."""
    groups, tasks, metric = comparison.groups, comparison.tasks, spoken(comparison.metric)
    groups = sorted(groups, key=lambda group: tasks.index(group.task))
    decimals = _decimals([group.final_value for group in groups])

    def final(group: Group) -> str:
        spread = "" if group.value_interval is None else f" ± {_number(group.value_interval, decimals)}"
        return _number(group.final_value, decimals) + spread

    columns = {"task": [group.task or "-" for group in groups]} if len(tasks) > 1 else {}
    columns["setting"] = [group.method for group in groups]
    names = len(columns)
    columns[_counted(comparison)] = [str(group.seeds) for group in groups]
    if any(group.left_out for group in groups):
        columns["left out"] = [str(len(group.left_out)) for group in groups]
    columns[f"final {metric}"] = [final(group) for group in groups]
    lengths = [[group.step for group in groups if group.task == task and group.step] for task in tasks]
    if any(own and min(own) < FULL_LENGTH * max(own) for own in lengths):
        columns["at step"] = [_number(group.step, 0) for group in groups]
    if comparison.metric != RETURN and any(group.final_return is not None for group in groups):
        columns["final return"] = [_number(group.final_return) for group in groups]
    if any(group.human_normalised is not None for group in groups):
        columns["human-normalised"] = [_number(group.human_normalised) for group in groups]
    for name in dict.fromkeys(name for group in groups for name in group.metrics if name != comparison.metric):
        columns[spoken(name)] = [_number(group.metrics.get(name)) for group in groups]
    caption = [f"A run's final {metric} is the mean of {window}."] if (window := window_text(comparison)) else []
    if any(group.value_interval is not None for group in groups):
        caption.append("± is a 95% interval over seeds.")
    if any(group.threshold is not None for group in groups):
        goal = "goal" if comparison.threshold is None else f"{comparison.threshold:g}"
        if comparison.threshold is None:
            columns["goal"] = ["-" if group.threshold is None else f"{group.threshold:g}" for group in groups]
        columns["reached"] = [f"{group.reached}/{group.seeds}" for group in groups]
        columns[f"steps to {goal}"] = [_number(group.steps_to_threshold, 0) for group in groups]
        columns["time"] = [_duration(group.seconds_to_threshold) for group in groups]
        if any(group.seeds > 1 for group in groups):
            caption.append("Steps and time are medians.")
    caption += ["Lower is better."] * comparison.minimize + comparison.caveats + _protocols(groups)
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], names, " ".join(caption))


def aggregate_table(comparison: Comparison) -> Table:
    """A row for each setting, across its tasks."""
    decimals, task_count = _decimals([one.iqm for one in comparison.aggregates]), len(comparison.tasks)
    rows = [
        [
            one.label,
            f"{len(one.tasks)}/{task_count}",
            str(one.runs),
            _number(one.iqm, decimals),
            f"[{', '.join(_number(end, decimals) for end in one.interval)}]" if one.interval else "-",
        ]
        for one in comparison.aggregates
    ]
    metric = spoken(comparison.metric)
    caption = f"IQM is the interquartile mean of the final {metric}, with a stratified bootstrap interval."
    sources = dict.fromkeys(scale.source for scale in comparison.scales)
    if sources:
        caption += f" Each task is scaled to 0-1, {' or '.join(_SCALE_SOURCES[source] for source in sources)}."
    if len({frozenset(one.tasks) for one in comparison.aggregates if one.tasks}) > 1:
        caption += " Rows that cover different tasks cannot be compared."
    return Table(["setting", "tasks", _counted(comparison), "IQM", "95% interval"], rows, 1, caption)


def tables(comparison: Comparison, with_iqm: bool) -> list[Table]:
    wants_aggregates = with_iqm or len(comparison.tasks) > 1
    return [settings_table(comparison), *([aggregate_table(comparison)] if wants_aggregates else [])]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _aligned(table: Table, cells: list[list[str]]) -> list[list[str]]:
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    justify = [str.ljust if index < table.names else str.rjust for index in range(len(widths))]
    return [[pad(cell, width) for pad, cell, width in zip(justify, row, widths, strict=True)] for row in cells]


def markdown(table: Table) -> Iterator[str]:
    headers, *rows = _aligned(table, [list(map(_markdown_text, row)) for row in (table.headers, *table.rows)])
    rule = ["-" * (len(cell) - 1) + ("-" if index < table.names else ":") for index, cell in enumerate(headers)]
    for row in (headers, rule, *rows):
        yield f"| {' | '.join(row)} |"
    if table.caption:
        yield from ("", _markdown_text(table.caption))


def latex(table: Table) -> Iterator[str]:
    """A `tabular` with the rules of the booktabs package. The caption is a comment, for the author to reword."""

    def cell(column: int, text: str) -> str:
        text = _latex_text(text)
        return text if column < table.names else re.sub(r"(?<!\w)-(?=\d)", "$-$", text)

    headers, *rows = _aligned(table, [[cell(*item) for item in enumerate(row)] for row in (table.headers, *table.rows)])
    if table.caption:
        yield f"% {_latex_text(table.caption)}"
    yield rf"\begin{{tabular}}{{{'l' * table.names}{'r' * (len(headers) - table.names)}}}"
    yield from (r"\toprule", " & ".join(headers) + r" \\", r"\midrule")
    yield from (" & ".join(row) + r" \\" for row in rows)
    yield from (r"\bottomrule", r"\end{tabular}")


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str) or not value.lstrip().startswith(("=", "+", "-", "@")):
        return value
    return value if re.fullmatch(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) else f"'{value}"


def write_csv(comparison: Comparison, stream: TextIO) -> None:
    """A line for each run. Columns that later releases added come last, so that the first ones keep their places."""
    names = dict.fromkeys(name for run in comparison.runs for name in run.metrics)
    rows = []
    for run in comparison.runs:
        row = asdict(run)
        settings, measured = row.pop("settings"), row.pop("metrics")
        added = {key: row.pop(key) for key in ("task", "final_value", "window", "non_finite_return", "row", "left_out")}
        row |= {f"settings.{key}": value for key, value in settings.items()}
        rows.append(row | {f"metrics.{name}": measured.get(name) for name in names} | added)
    csv.writer(stream, lineterminator="\n").writerows([rows[0], *(map(_csv_cell, row.values()) for row in rows)])
