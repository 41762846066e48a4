"""The `env` section of a profile."""

from typing import Annotated, Any

from msgspec import Meta

from rlaunch.fields import Section, Size

Row = Annotated[int, Meta(ge=0, le=210)]


class EnvSettings(Section, frozen=True):
    id: Annotated[str, Meta(min_length=1)]
    batch: Annotated[int, Meta(ge=1, le=4096)] = 8
    size: tuple[Size, Size] = (42, 42)
    frames: Annotated[int, Meta(ge=1, le=16)] = 2
    atari_rows: tuple[Row, Row] = (34, 194)
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.atari_rows[0] >= self.atari_rows[1]:
            raise ValueError("atari_rows must be [top, bottom] with top above bottom, such as [34, 194]")
