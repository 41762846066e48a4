"""The `metrics` section of a profile."""

from typing import Annotated

from msgspec import Meta

from rlaunch.common.fields import Positive, Section


class ScriptMetricsSettings(Section, frozen=True):
    tag: Annotated[str, Meta(min_length=1)]
    stall_timeout: Positive = 600.0
