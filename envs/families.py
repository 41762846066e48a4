"""The ids of the games that need an extra. This imports no emulator, so the command line can use it."""

import re
import shlex
import sys
from typing import NamedTuple

from rlaunch.envs.settings import EnvSettings

# The module that each extra brings.
EXTRAS = {"doom": "vizdoom", "mario": "gym_super_mario_bros", "procgen": "envpool"}
PROCGEN_SIDE = 64

# The lowest and highest scores in easy and in hard mode, from Cobbe et al. 2020, arXiv 1912.01588, appendix C.
PROCGEN_SCORES = {
    "bigfish": ((1, 40), (0, 40)),
    "bossfight": ((0.5, 13), (0.5, 13)),
    "caveflyer": ((3.5, 12), (2, 13.4)),
    "chaser": ((0.5, 13), (0.5, 14.2)),
    "climber": ((2, 12.6), (1, 12.6)),
    "coinrun": ((5, 10), (5, 10)),
    "dodgeball": ((1.5, 19), (1.5, 19)),
    "fruitbot": ((-1.5, 32.4), (-0.5, 27.2)),
    "heist": ((3.5, 10), (2, 10)),
    "jumper": ((3, 10), (1, 10)),
    "leaper": ((3, 10), (1.5, 10)),
    "maze": ((5, 10), (4, 10)),
    "miner": ((1.5, 13), (1.5, 20)),
    "ninja": ((3.5, 10), (2, 10)),
    "plunder": ((4.5, 30), (3, 30)),
    "starpilot": ((2.5, 64), (1.5, 35)),
}
DOOM_IDS = ("doom-dense", "doom-sparse", "doom-very-sparse")
_PROCGEN_ID = re.compile(r"(?:procgen:)?(?:procgen-)?([a-z]+)(?:-v0)?")
_MARIO_ID = re.compile(r"(?:mario|supermariobros)-([1-8]-[1-4])(?:-v0)?")


class Title(NamedTuple):
    family: str
    name: str


def identify(env_id: str) -> Title | None:
    folded = env_id.strip().casefold()
    if folded in DOOM_IDS:
        return Title("doom", folded.removeprefix("doom-"))
    if match := _MARIO_ID.fullmatch(folded):
        return Title("mario", match[1])
    match = _PROCGEN_ID.fullmatch(folded)
    # A bare `Maze-v0` is more likely the user's own.
    if match and match[1] in PROCGEN_SCORES and (folded == match[1] or folded.startswith("procgen")):
        return Title("procgen", match[1])
    return None


def procgen_game(env_id: str) -> str | None:
    title = identify(env_id)
    return title.name if title and title.family == "procgen" else None


def known_ids() -> list[str]:
    return [*DOOM_IDS, *PROCGEN_SCORES, *(f"mario-{world}-{stage}" for world in range(1, 9) for stage in range(1, 5))]


def install_command(family: str, python: str = sys.executable) -> str:
    return shlex.join([python, "-m", "pip", "install", f".[{family}]"]) + "  # in your clone of rlaunch"


def frame_bytes(settings: EnvSettings) -> int:
    """Of one frame, taking any other environment for one with images."""
    if procgen_game(settings.id):
        return PROCGEN_SIDE**2 * 3 * (2 if settings.augment == "recenter" else 1)
    return settings.size[0] * settings.size[1]


def normalised_score(settings: EnvSettings, score: float) -> float | None:
    """0 for a policy that sees nothing and 1 for the best possible. Published for easy and hard mode only."""
    game, mode = procgen_game(settings.id), settings.procgen.distribution_mode
    if game is None or mode not in ("easy", "hard"):
        return None
    lowest, highest = PROCGEN_SCORES[game][mode == "hard"]
    return (score - lowest) / (highest - lowest)
