"""The `env` section of a profile."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import force_setattr

from rlaunch.common.fields import Section, Size

ATARI_SCREEN_ROWS = (0, 210)
Row = Annotated[int, Meta(ge=0, le=250)]
Level = Annotated[int, Meta(ge=0, lt=2**30)]
Augmentation = Literal["none", "cutout", "cross", "randcrop", "randcuts", "jitter", "random", "recenter"]
_REFERENCE = re.compile(r"(\w+(?:\.\w+)*)[:.](\w+)")


class ProcgenSettings(Section, frozen=True):
    num_levels: Level = 0
    """How many levels to train on. 0 means all of them."""
    start_level: Level = 0
    """The first of those levels."""
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] = "easy"
    """The kind of level. Every game has `easy` and `hard`."""
    paint_vel_info: bool = False
    """Draw the player's velocity in a corner, in the games that support it."""
    use_generated_assets: bool = False
    """Draw with random sprites in place of the designed ones."""
    center_agent: bool = True
    """Centre the view on the player, rather than show the whole level."""
    use_sequential_levels: bool = False
    """Go on to another level at the end of one, within the same episode."""
    use_backgrounds: bool = True
    """Draw backgrounds. Without them, the background is black."""
    restrict_themes: bool = False
    """Use one theme for the sprites in all levels."""
    use_monochrome_assets: bool = False
    """Draw rectangles of one colour in place of sprites."""

    def overlaps(self, start_level: int, num_levels: int) -> bool:
        """Training on all levels counts as no overlap: one level in two billion is not seen twice."""
        end = min(self.start_level + self.num_levels, start_level + num_levels)
        return max(self.start_level, start_level) < end


class AtariSettings(Section, frozen=True):
    max_of_frames: bool = False
    """Show the maximum of the last two frames, since some sprites are drawn only in every other one."""
    noop_starts: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Begin each episode with between 1 and this many frames in which no button is pressed."""
    full_actions: bool = False
    """Offer all 18 actions, rather than the game's minimal set."""
    life_signal: bool = False
    """For learning, take a lost life as the end of an episode. Returns are still those of whole games."""


class MarioSettings(Section, frozen=True):
    emulator: Literal["stable-retro", "nes-py"] = "stable-retro"
    """The emulator. nes-py is far slower, and serves the runs that were trained on it."""


class EnvSettings(Section, frozen=True):
    id: Annotated[str, Meta(min_length=1)]
    """A known id, `module:Id` for one that your module registers, or `module:name` for a class or factory."""
    batch: Annotated[int, Meta(ge=1, le=4096)] = 8
    """How many copies of the environment each worker steps together."""
    size: tuple[Size, Size] = (42, 42)
    """The height and width to which images are resized."""
    frames: Annotated[int, Meta(ge=1, le=16)] = 2
    """How many of the latest images or grids the agent sees at once. Vectors are not stacked."""
    atari_rows: tuple[Row, Row] | Literal["pong-playfield"] | None = None
    """Crop an Atari screen to the rows `[top, bottom]`. `pong-playfield` crops Pong to [34, 194], and no other game."""
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    """Truncate each episode after this many steps."""
    options: dict[str, Any] = {}
    """Keywords for the environment's constructor."""
    procgen: ProcgenSettings = ProcgenSettings()
    """Procgen's own options."""
    augment: Augmentation = "none"
    """An augmentation of the images in training. `recenter` applies in evaluation too."""
    colour: bool = False
    """Keep the colours of images, which are otherwise made grey."""
    observations: Literal["auto", "image", "grid", "vector", "legacy"] = "auto"
    """How arrays are read. `legacy` takes a lone array of bytes for a grey image, and all else for one vector."""
    wrappers: tuple[Any, ...] = ()
    """Gymnasium wrappers, the innermost first, each as `module:name` or `module:name: {keyword: value}`."""
    family: Annotated[str, Meta(pattern=r"\A[\w.]+:\w+\Z")] | None = None
    """Your own `Family` of environments, as `module:name`."""
    atari: AtariSettings = AtariSettings()
    """The parts of the Atari protocol that the id does not fix."""
    mario: MarioSettings = MarioSettings()
    """Mario's own options."""
    stagger: Annotated[int, Meta(ge=0, le=10**9)] = 0
    """Truncate the first episodes at even spaces within this many steps, so that a batch does not stay in step."""
    returns: Literal["own", "wrapped"] = "own"
    """Whether reported returns add up the task's own rewards, or those that the wrappers give the agent."""
    action_masks: bool = True
    """Take only the actions that the environment's mask allows, where it has one."""

    def __post_init__(self) -> None:
        if isinstance(self.atari_rows, tuple) and self.atari_rows[0] >= self.atari_rows[1]:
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
