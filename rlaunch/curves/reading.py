"""A run's curves by name, in time and memory that do not grow with the run."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from rlaunch.common.errors import some, suggest
from rlaunch.curves.arrangement import Arrangement, Part, arrange, name_curves, reach
from rlaunch.curves.settings import ScriptMetricsSettings
from rlaunch.curves.store import COUNTERS, Point, Store
from rlaunch.curves.tags import RETURN as RETURN
from rlaunch.curves.tags import default_window, return_candidates
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir

MAX_WHOLE_POINTS = 2000
# Read beyond the window, for the speed and for a writer whose steps are a little out of order.
EXTRA_POINTS = 50


def _row(total: int, points: Sequence[Point], window: int) -> Progress:
    (first_step, first_seconds, _), (step, seconds, _) = points[0], points[-1]
    speed = (step - first_step) / (seconds - first_seconds) if seconds > first_seconds else 0
    values = [value for _, _, value in points[-window:]]
    episodes = total if window > 1 else 0  # a mean does not say how many episodes it covers
    return Progress(step, round(seconds, 3), round(speed, 1), episodes, sum(values) / len(values))


class Curves:
    """As they were when this was made. Wherever a name is asked for, "return" means the curve that is the return."""

    def __init__(self, run: RunDir | Store) -> None:
        self.store = run if isinstance(run, Store) else Store(run)
        self.index = self.store.index
        self.series = name_curves(self.index.series)

    def names(self) -> list[str]:
        return [RETURN, *sorted(self.series.keys() - {RETURN, *COUNTERS.values()})]

    def latest(self) -> dict[str, float]:
        """The newest value of each curve, if that is finite."""
        newest = {name: max(own, key=lambda one: one.last_time).latest for name, own in self.series.items()}
        return {name: value for name, value in newest.items() if value is not None and name not in COUNTERS.values()}

    def window(self, name: str = RETURN) -> int:
        """How many logged values make the mean that is shown and compared."""
        if name in (RETURN, self.index.return_tag):
            return max(self.index.window, 1)
        return 1 if self.index.holds_means else default_window(name)

    def arrangement(self, name: str = RETURN) -> Arrangement:
        name = (self.index.return_tag or "") if name == RETURN else name
        return arrange(self.series.get(name, []), self.index.restarts)

    def _last_points(self, parts: Sequence[Part], step: int, count: int) -> tuple[int, list[Point]]:
        """How many points there are up to `step`, and the last `count` of them in order of steps."""
        total, points = 0, list[Point]()
        for part in reversed(parts):
            if part.first_step > step:
                continue
            if len(points) == count and part.last_step < points[0][0] and part.last_step < part.limit:
                total += part.series.count
                continue
            own_step = min(step, part.limit) - part.shift
            end = self.store.count_up_to(part.series, own_step)
            last = self.store.points(part.series, max(end - count, 0), end)
            last = [(at + part.shift, seconds, value) for at, seconds, value in last if at <= own_step]
            total, points = total + end, sorted(last + points, key=itemgetter(0))[-count:]
        return total, points

    def row_at(self, parts: Sequence[Part], step: int, window: int) -> Progress | None:
        total, points = self._last_points(parts, step, window + EXTRA_POINTS)
        return _row(total, points, window) if points else None

    def sampled_rows(self, name: str, count: int) -> Iterator[Progress]:
        """The mean at every point of a short curve, and at `count` evenly spaced steps of a long one."""
        parts, window = self.arrangement(name).curve, self.window(name)
        last = reach(parts)
        if sum(part.series.count for part in parts) <= MAX_WHOLE_POINTS:
            _, points = self._last_points(parts, last, MAX_WHOLE_POINTS)
            for end in range(1, len(points) + 1):
                yield _row(end, points[max(end - window - EXTRA_POINTS, 0) : end], window)
            return
        first, previous = min(part.first_step for part in parts), None
        for number in range(count):
            row = self.row_at(parts, first + (last - first) * number // max(count - 1, 1), window)
            if row and row.step != previous:
                previous = row.step
                yield row

    def sample(self, name: str = RETURN, count: int = 400) -> list[tuple[int, float]]:
        """At most `count` steps and means, up to the newest. A mean may be NaN. Empty if the name was not logged."""
        rows = list(self.sampled_rows(name, count))
        spread = rows[:: -max(math.ceil(len(rows) / count), 1)][::-1]
        return [(row.step, row.mean_return) for row in spread if row.mean_return is not None]

    def first(self, name: str, count: int) -> list[tuple[int, float]]:
        """The first `count` steps and values, as they were logged."""
        points = [
            (step + part.shift, value)
            for part in self.arrangement(name).curve
            for step, _, value in self.store.points(part.series, 0, min(count, part.series.count))
            if step + part.shift <= part.limit
        ]
        return sorted(points, key=itemgetter(0))[:count]

    def rows(self, count: int = 400) -> list[Progress]:
        """At most `count` of the rows that a built-in agent has reported, evenly spaced and up to the newest."""
        spine = self.series.get(COUNTERS["episodes"], [])
        times = {step: seconds for series in spine for step, seconds, _ in self.store.points(series)}
        steps = set(list(times)[:: -max(math.ceil(len(times) / count), 1)])
        values: dict[int, dict[str, float]] = defaultdict(dict)
        for name, own in self.series.items():
            for step, _, value in (point for series in own for point in self.store.points(series)):
                if step in steps:
                    values[step][name] = value
        rows = []
        for step, scalars in sorted(values.items()):
            episodes, updates, speed = (scalars.pop(tag) for tag in COUNTERS.values())
            mean = scalars.pop(RETURN, None)
            rows.append(Progress(step, times[step], speed, int(episodes), mean, scalars, int(updates)))
        return rows


def shared_logs(curves: Curves) -> list[str]:
    return [
        f"{path} is not read, because the run {source.shared_with} wrote to it at the same time"
        for path, source in curves.index.sources.items()
        if source.shared_with
    ]


def missing_return(curves: Curves, asked: ScriptMetricsSettings | None) -> tuple[str, str] | None:
    """Why a script has no return, with what was found in its place, and the flag of `rlaunch curves` that may help."""
    asked, names, sources = asked or ScriptMetricsSettings(), sorted(curves.series), curves.index.sources
    if curves.index.return_tag in names:
        return None
    if asked.pattern:
        return f"no printed line has matched metrics.pattern, {asked.pattern}", "--pattern REGEX"
    if shared := shared_logs(curves):
        return f"{shared[0]}. Give each run a folder of its own, such as {{run_dir}}", "--file PATH"
    candidates = [name for name in names if asked.tag in {one.tag for one in curves.series[name]}]
    if candidates := candidates if asked.tag else return_candidates(names):
        return f"the return could be any of {some(candidates)}", "--tag NAME"
    logs = {path: source for path, source in sources.items() if not path.endswith(".values")}
    if stepless := [f"{path} is not read, because {one.problem}" for path, one in logs.items() if one.problem]:
        return some(stepless, 3), "--step COLUMN"
    if asked.file and not any(one.is_named for one in curves.index.series):
        return f"metrics.file, {asked.file}, names no log of this run that has a header and numbers", "--file PATH"
    wanted = f"'{asked.tag}'" if asked.tag else "a return under any of the usual tags"
    if not (names or logs):
        return f"the script has not written {wanted}: no log of this run was found", "--file PATH or --pattern REGEX"
    places = sorted({os.path.dirname(path) or "." if "tfevents" in path else path for path in logs}) or ["its output"]
    hint = suggest(asked.tag, names) if asked.tag and names else ""
    found = f"only {some(names)}" if names else "nor any other scalar"
    hint = f". {hint}" if hint.startswith("Did") else ""
    return f"the script has not written {wanted}, {found}, in {some(places)}{hint}", "--tag NAME"


def missing_return_text(curves: Curves, asked: ScriptMetricsSettings | None, run: str) -> str | None:
    """With the command that chooses another, unless the log itself is spoilt."""
    if (missing := missing_return(curves, asked)) is None:
        return None
    why, flag = missing[0].rstrip("."), missing[1]
    stop = "" if why.endswith("?") else "."
    return why if shared_logs(curves) else f"{why}{stop} Choose with `rlaunch curves {run} {flag}`"
