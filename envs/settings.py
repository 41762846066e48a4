"""The `env` section of a profile."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rlaunch.common.fields import Section, Size

ATARI_SCREEN_ROWS = (0, 210)
Row = Annotated[int, Meta(ge=0, le=210)]
Level = Annotated[int, Meta(ge=0, lt=2**30)]
Augmentation = Literal["none", "cutout", "cross", "randcrop", "randcuts", "jitter", "random", "recenter"]
# `legacy` is how version 0.1 read every observation: one uint8 array as a grey image, and all else as one vector.
Treatment = Literal["auto", "image", "grid", "vector", "legacy"]
_REFERENCE = re.compile(r"(\w+(?:\.\w+)*)[:.](\w+)")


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


class AtariSettings(Section, frozen=True):
    max_of_frames: bool = False
    noop_starts: Annotated[int, Meta(ge=0, le=1000)] = 0
    full_actions: bool = False
    life_signal: bool = False


class MarioSettings(Section, frozen=True):
    emulator: Literal["stable-retro", "nes-py"] = "stable-retro"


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
    colour: bool = False
    observations: Treatment = "auto"
    wrappers: tuple[Any, ...] = ()
    family: Annotated[str, Meta(pattern=r"\A[\w.]+:\w+\Z")] | None = None
    atari: AtariSettings = AtariSettings()
    mario: MarioSettings = MarioSettings()
    stagger: Annotated[int, Meta(ge=0, le=10**9)] = 0

    def __post_init__(self) -> None:
        if self.atari_rows[0] >= self.atari_rows[1]:
            raise ValueError("atari_rows must be [top, bottom] with top above bottom, such as [34, 194]")
        # One spelling, so that runs compare equal and whoever looks for `module:name` finds each wrapper.
        calls = self.wrapper_calls()
        force_setattr(self, "wrappers", tuple({name: keywords} if keywords else name for name, keywords in calls))

    def wrapper_calls(self) -> list[tuple[str, dict[str, Any]]]:
        """Each wrapper's `module:name` and keywords, the innermost first."""
        calls = []
        for entry in self.wrappers:
            name, keywords = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
            match = _REFERENCE.fullmatch(name.strip()) if isinstance(name, str) else None
            if match is None or not isinstance(keywords, dict | None):
                raise ValueError(
                    f"wrappers cannot hold {str(entry)[:80]}. Write each as `module:name`, or with keywords "
                    "as `module:name: {keyword: value}`."
                )
            calls.append((f"{match[1]}:{match[2]}", keywords or {}))
        return calls


def as_trained(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored profile whose `env` plays as it did when the profile was stored, where a newer key's default differs."""
    if not isinstance(env := stored.get("env"), dict):
        return stored
    earlier: dict[str, Any] = {}
    if re.match("(?!procgen:).*:", str(env.get("id"))):  # only users' own environments are read differently now
        earlier["observations"] = "legacy"
    if "mario" in str(env.get("id")).casefold():
        earlier["mario"] = {"emulator": "nes-py"}
    return stored | {"env": earlier | env}
