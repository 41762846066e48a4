"""The `notify` section of a profile. It is stored privately, since a command may hold a webhook's address."""

from typing import Annotated, Literal

from msgspec import Meta

from rlaunch.common.fields import Section

_Text = Annotated[str, Meta(min_length=1)]


class NotifySettings(Section, frozen=True):
    on_end: _Text | None = None
    on_stall: _Text | None = None
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 60.0
    tracker: Literal["wandb", "mlflow"] | None = None
    project: _Text = "rlaunch"
