"""The `notify` section of a profile. It is stored privately, since a command may hold a webhook's address."""

import importlib.util
import re
import shlex
import sys
from typing import Annotated, Literal

from msgspec import Meta

from rlaunch.common.errors import UserError
from rlaunch.common.fields import Section

_CLIENTS = {"wandb": "wandb", "mlflow": "mlflow-skinny alembic sqlalchemy"}
_Text = Annotated[str, Meta(min_length=1)]


class NotifySettings(Section, frozen=True):
    on_end: _Text | None = None
    """A shell command that runs once when the run ends. `--on-end` sets it."""
    on_stall: _Text | None = None
    """A shell command that runs when the run stalls, once for each step at which it does."""
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 60.0
    """The seconds that a hook may take, and that a tracker has for its last values."""
    tracker: Literal["wandb", "mlflow"] | None = None
    """Copies the run's curves and settings to Weights & Biases or MLflow."""
    project: _Text = "rlaunch"
    """The project in Weights & Biases, or the experiment in MLflow."""


def check_tracker(settings: NotifySettings) -> None:
    if (name := settings.tracker) and importlib.util.find_spec(name) is None:
        install = f"{shlex.quote(sys.executable)} -m pip install {_CLIENTS[name]}"
        raise UserError(f"notify.tracker: {name} is not installed beside rlaunch. Run: {install}")


def hide_hooks(command: list[str], hidden: str) -> list[str]:
    """A command line without the values of `--on-end` and of `--set notify...`."""
    holds_hook = re.compile(r"(?is)\A(--on-end=|(?:--set=|--grid=)?\s*notify\b[^=]*=).*")
    return [
        hidden if before == "--on-end" else holds_hook.sub(lambda match: match[1] + hidden, word)
        for before, word in zip(["", *command], command, strict=False)
    ]
