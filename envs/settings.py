"""The `env` section of a profile."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rlaunch.common.fields import Section, Size

Row = Annotated[int, Meta(ge=0, le=210)]
Level = Annotated[int, Meta(ge=0, lt=2**30)]
Augmentation = Literal["none", "cutout", "cross", "randcrop", "randcuts", "jitter", "random", "recenter"]


class ProcgenSettings(Section, frozen=True):
    num_levels: Level = 0
    start_level: Level = 0
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] = "easy"
    paint_vel_info: bool = False
    use_generated_assets: bool = False
    center_agent: bool = True
    use_sequential_levels: bool = False
    use_backgrounds: bool = True
    restrict_themes: bool = False
    use_monochrome_assets: bool = False

    def overlaps(self, start_level: int, num_levels: int) -> bool:
        """Training on all levels counts as no overlap: one level in two billion is not seen twice."""
        end = min(self.start_level + self.num_levels, start_level + num_levels)
        return max(self.start_level, start_level) < end


class EnvSettings(Section, frozen=True):
    id: Annotated[str, Meta(min_length=1)]
    batch: Annotated[int, Meta(ge=1, le=4096)] = 8
    size: tuple[Size, Size] = (42, 42)
    frames: Annotated[int, Meta(ge=1, le=16)] = 2
    atari_rows: tuple[Row, Row] = (34, 194)
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    options: dict[str, Any] = {}
    procgen: ProcgenSettings = ProcgenSettings()
    augment: Augmentation = "none"

    def __post_init__(self) -> None:
        if self.atari_rows[0] >= self.atari_rows[1]:
            raise ValueError("atari_rows must be [top, bottom] with top above bottom, such as [34, 194]")
