"""What rlaunch knows of a family of environments. A record imports no emulator, so the command line can read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from rlaunch.envs.settings import EnvSettings

if TYPE_CHECKING:
    from rlaunch.envs.base import Array, Env, Game

MIB = 2**20
GameMaker = Callable[[str, EnvSettings, int, bool], "Game"]
BatchMaker = Callable[[str, EnvSettings, Sequence[int], Callable[["Array"], "Array"] | None], "Env"]


def picture_bytes(settings: EnvSettings) -> int:
    return settings.size[0] * settings.size[1] * (3 if settings.colour else 1)


class Survey(Struct, frozen=True):
    """What a run found out about its environment. It is stored, so that no command has to make one to say it."""

    format: int = 1
    summary: str = ""
    warnings: list[str] = []
    metrics: list[str] = []  # as its family names them

    def lines(self) -> list[str]:
        return [self.summary, *self.warnings]


@dataclass(frozen=True, kw_only=True)
class Family:
    """A maker may be given as `module:name`, so that its emulator is imported only where games are played."""

    name: str
    # The ids to suggest after a typing mistake. Without `parse` they are the only ones, and each is its game's name.
    ids: Sequence[str] = ()
    # From an id to its game's name, or to None for an id of another family.
    parse: Callable[[str], str | None] | None = None

    # One game, from its name, the settings, a seed, and whether it will be asked to draw itself.
    make_game: GameMaker | str | None = None
    # For an emulator that steps many games at once: from the name, the settings, the seeds and the augmentation.
    make_batch: BatchMaker | str | None = None
    # The same game as a Gymnasium environment, for a user's own loop: from its name and the settings.
    make_gymnasium: Callable[[str, EnvSettings], Any] | str | None = None
    keys: tuple[str, ...] = ()  # which of `env.options` and `env.wrappers` the maker reads

    packages: tuple[str, ...] = ()  # the modules that must be installed
    extra: str | None = None  # the extra of rlaunch that brings them

    metrics: tuple[str, ...] = ()  # the keys of `Game.facts`

    # Memory: what the emulator takes once in each process, what each game takes, and one frame.
    process_bytes: int = 0
    game_bytes: int = 2 * MIB
    frame_bytes: Callable[[EnvSettings], int] = picture_bytes

    # The scores of a game that count as 0 and 1, or None where there are none.
    reference_scores: Callable[[str, EnvSettings], tuple[float, float] | None] | None = None
    # The rules that a score was earned under, in words. With it, the reference scores are taken as a human's.
    protocol: Callable[[EnvSettings], str] | None = None
    has_levels: bool = False  # whether `env.procgen` chooses its levels, so that some can be held out
    crops: bool = False  # whether it reads `env.atari_rows`
    similar_rewards: bool = True  # whether one way to clip and scale rewards suits all its games
    recenters: tuple[str, ...] = ()  # the games in which `env.augment: recenter` can find the player

    def game(self, env_id: str) -> str | None:
        if self.parse:
            return self.parse(env_id)
        return next((known for known in self.ids if known.casefold() == env_id.strip().casefold()), None)
