"""The `metrics` section of a profile."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta

from rlaunch.common.fields import Positive, Section
from rlaunch.runs.rundir import RunDir

Text = Annotated[str, Meta(min_length=1)]


class ScriptMetricsSettings(Section, frozen=True):
    """How a script's return is read, where rlaunch does not find it alone."""

    tag: Text | None = None
    """The tag or column that is the return. By default it is a library's usual one, or the only one that is plainly a
    return."""
    file: Text | None = None
    """The log that has the return, as a path or a glob, in the script's folder or in `{run_dir}`."""
    step: Text | None = None
    """The column that counts steps, in a CSV file, JSON lines or a Weights & Biases run."""
    pattern: Text | None = None
    """A regular expression with the groups `step` and `value`, for a script that only prints its return."""
    window: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """How many of the last values make the return that is shown. The default is 20, or 1 for a tag that is a mean."""
    minimize: bool = False
    """Lower is better, as for a loss or a cost. `compare` then counts the lowest values as the best."""
    stall_timeout: Positive = 600.0
    """The run is called stalled when its step has not advanced for this many seconds."""

    def problem(self) -> tuple[str, str] | None:
        """The key that is wrong, and how."""
        if self.pattern is None:
            return None
        if other := "tag" if self.tag else "file" if self.file else None:
            return "pattern", f"reads the return from printed lines, and `{other}` from a log. Keep one."
        example = r"'step=(?P<step>\d+) return=(?P<value>\S+)'"
        try:
            groups = re.compile(self.pattern).groupindex
        except (re.error, RecursionError, OverflowError) as error:
            return "pattern", f"is no regular expression: {error}. Write it like {example}."
        if not {"step", "value"} <= groups.keys():
            return "pattern", f"needs the groups `step` and `value`. Write it like {example}."
        return None


def stored_settings(run: RunDir) -> ScriptMetricsSettings:
    return msgspec.convert((run.profile.read() or {}).get("metrics") or {}, ScriptMetricsSettings)
