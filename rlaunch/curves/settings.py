"""The `metrics` section of a profile."""

import re
from typing import Annotated

from msgspec import Meta

from rlaunch.common.fields import Positive, Section

Text = Annotated[str, Meta(min_length=1)]


class ScriptMetricsSettings(Section, frozen=True):
    """With neither `tag` nor `pattern`, the return is the first usual tag that the script logs."""

    tag: Text | None = None
    pattern: Text | None = None
    window: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    stall_timeout: Positive = 600.0

    def problem(self) -> tuple[str, str] | None:
        """The key that is wrong, and how."""
        if self.pattern is None:
            return None
        if self.tag is not None:
            return "pattern", "reads the return from printed lines, and `tag` from TensorBoard events. Keep one."
        example = r"'step=(?P<step>\d+) return=(?P<value>\S+)'"
        try:
            groups = re.compile(self.pattern).groupindex
        except (re.error, RecursionError, OverflowError) as error:
            return "pattern", f"is no regular expression: {error}. Write it like {example}."
        if not {"step", "value"} <= groups.keys():
            return "pattern", f"needs the groups `step` and `value`. Write it like {example}."
        return None
