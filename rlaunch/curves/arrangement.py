"""Which series make one curve, and how: side by side, one phase after another, or starting again."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from rlaunch.curves.store import Kind, Series
from rlaunch.curves.tags import is_evaluation

NO_LIMIT = 2**63 - 1
# Two attempts of the same length seldom end an episode at the same step.
NEARLY_AS_FAR = 0.98
# A file's times are this coarse, so one that was last written at a time counts as in use for that much longer.
FILE_CLOCK_TICK = 0.005
# What differs between the folders of writers that share one job: a replica's number, or the time of its start.
_REPLICA = re.compile(
    r"(?i)(actor|worker|rank|env|proc|process|replica|node|gpu|learner|sampler|collector|version|trainer|runner)[-_.]?\d+"
    r"|(?<![^/])\d+(?![^/.])|(?<![.\d])\d{6,}|\d\d[-_:]\d\d[-_:]\d\d"
)


@dataclass(frozen=True)
class Part:
    """A series, with `shift` added to its steps, up to and including the shifted step `limit`."""

    series: Series
    shift: int = 0
    limit: int = NO_LIMIT

    @property
    def first_step(self) -> int:
        return self.series.first_step + self.shift

    @property
    def last_step(self) -> int:
        return min(self.series.last_step + self.shift, self.limit)


@dataclass(frozen=True)
class Arrangement:
    """`latest` leads to the newest value. `curve` is the same, unless an attempt before a restart got further."""

    latest: list[Part]
    curve: list[Part]


def reach(parts: Sequence[Part]) -> int:
    return max((part.last_step for part in parts), default=0)


def _overlapping(series: Sequence[Series]) -> Iterator[list[Series]]:
    """In order of time, the sets of series that were being written at once."""
    together: list[Series] = []
    end = 0.0
    for one in sorted(series, key=lambda one: (one.opened, one.number)):
        if together and one.opened >= end:
            yield together
            together = []
        end = max(end, one.last_time) if together else one.last_time
        together.append(one)
    if together:
        yield together


def arrange(series: Sequence[Series], restarts: Sequence[float]) -> Arrangement:
    parts: list[Part] = []
    longest: list[Part] = []
    shift = 0
    # The span of the script's own steps since it last counted from the start, and when it last wrote.
    begin, front, last_time = 0, 0, 0.0
    for together in _overlapping(series):
        first, last = min(one.first_step for one in together), max(one.last_step for one in together)
        from_the_start = first - begin <= front - first
        quiet_since = max(last_time - FILE_CLOCK_TICK, parts[-1].series.opened) if parts else 0
        if not parts:
            begin, front = first, last
        elif first > front:
            front = last
        elif any(quiet_since <= time <= together[0].opened for time in restarts):
            if reach(parts) >= NEARLY_AS_FAR * reach(longest):
                longest = parts
            if from_the_start:
                shift, begin = 0, first
            parts = [replace(p, limit=min(p.limit, first + shift - 1)) for p in parts if p.first_step < first + shift]
            front = last
        elif from_the_start and last > first:  # a value at a single step is no phase of training
            shift, begin, front = shift + front, first, last
        else:
            front = max(front, last)
        parts.extend(Part(one, shift) for one in together)
        last_time = max(one.last_time for one in together)
    return Arrangement(parts, parts if reach(parts) >= NEARLY_AS_FAR * reach(longest) else longest)


def _grouped(series: Iterable[Series], key: Callable[[Series], str]) -> dict[str, list[Series]]:
    groups = defaultdict(list)
    for one in series:
        groups[key(one)].append(one)
    return groups


def _writer(series: Series) -> str:
    """An event file's name says nothing, and a table's format is no part of its name."""
    writer = os.path.dirname(series.file) if series.kind == "events" else os.path.splitext(series.file)[0]
    return f"{writer}/{series.label}" if series.label else writer


def _job(series: Series) -> str:
    """What the writers that are replicas of each other have in common."""
    return re.sub(r"-\d+$", "", series.file) if series.kind == "printed" else _REPLICA.sub("", _writer(series))


def _own_parts(paths: Iterable[str]) -> dict[str, str]:
    """Each path without the folders that all of them start with, and the names that all end in."""
    split = {path: path.split("/") for path in paths}
    for end in (0, -1):
        while all(len(parts) > 1 for parts in split.values()) and len({parts[end] for parts in split.values()}) == 1:
            for parts in split.values():
                del parts[end]
    return {path: "/".join(parts) for path, parts in split.items()}


def _best_format(series: list[Series]) -> list[Series]:
    kind = min((one.kind for one in series), key=get_args(Kind).index)
    return [one for one in series if one.kind == kind]


def _is_second_copy(file: str, files: set[str]) -> bool:
    """DreamerV3 writes each score to two files."""
    return file.endswith("scores.jsonl") and file.removesuffix("scores.jsonl") + "metrics.jsonl" in files


def _curves_of_tag(tag: str, series: list[Series]) -> dict[str, list[Series]]:
    """Writers that the script kept apart get curves of their own, named after their folders or files."""
    series = [one for one in series if one.is_named] or series
    files = {one.file for one in series}
    series = [one for one in series if not _is_second_copy(one.file, files)]
    own = _own_parts(map(_writer, series))
    if len(own) == 1:
        return {tag: _best_format(series)}
    # `add_scalars("reward", {"best": ...})` writes the tag `reward` into the folder `reward_best`.
    keyed = re.compile(rf"(?:^|/){re.escape(tag.replace('/', '_'))}_([^/]+)$|(?:^|/){re.escape(tag)}/(.+)$")

    def name(one: Series) -> str:
        key = keyed.search(_writer(one)) if one.kind == "events" else None
        return (
            f"{tag}/{key[1] or key[2]}" if key else f"{own[_writer(one)]}/{tag}".replace("monitor/monitor/", "monitor/")
        )

    evaluating = [one for one in series if is_evaluation(own[_writer(one)])]
    if len(evaluating) == len(series):
        evaluating = []
    numbers = {one.number for one in evaluating}
    training = _best_format([one for one in series if one.number not in numbers])
    curves = {label: _best_format(group) for label, group in _grouped(evaluating, name).items()}
    jobs = (_grouped(together, _job) for together in _overlapping(training))
    has_keys = len({one.label or name(one) for one in training if one.label or name(one).startswith(f"{tag}/")}) > 1
    if has_keys or any(len(together) > 1 for together in jobs):
        return curves | _grouped(training, name)
    return curves | {tag: training}


def name_curves(series: Iterable[Series]) -> dict[str, list[Series]]:
    """Every curve by its name, which is its tag unless several have that tag."""
    by_tag = _grouped((one for one in series if one.count), lambda one: one.tag)
    curves: dict[str, list[Series]] = {}
    for tag, own in by_tag.items():
        for name, group in _curves_of_tag(tag, own).items():
            curves[name if name == tag or name not in by_tag else f"{_writer(group[0])}:{tag}"] = group
    return curves
