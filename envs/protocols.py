"""Atari's and Procgen's ids, rules and reference scores. Nothing here loads an emulator."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlaunch.envs.settings import EnvSettings

MAX_FRAMES = 108_000
PONG_PLAYFIELD = (34, 194)  # above it are the scores, and below it a wall
ATARI_SETTINGS = {
    "size": [70, 80], "colour": False, "frames": 3, "stagger": 3200,
    "atari": {"max_of_frames": True, "noop_starts": 30, "life_signal": True},
}  # fmt: skip
ATARI_ID = re.compile(r"(?:ALE/)?([a-z0-9]+?)(Deterministic|NoFrameskip)?-v([045])", re.IGNORECASE)
PROCGEN_ID = re.compile(r"(?:procgen:)?(?:procgen-)?([a-z]+)(?:-v0)?")

# What a random policy and a human tester score in the 57 Atari games, with up to 30 no-op starts. The figures are
# DeepMind's, as published with DQN Zoo (Quan and Ostrovski 2020).
RANDOM_AND_HUMAN: dict[str, tuple[float, float]] = {
    "alien": (227.8, 7127.7), "amidar": (5.8, 1719.5), "assault": (222.4, 742), "asterix": (210, 8503.3),
    "asteroids": (719.1, 47388.7), "atlantis": (12850, 29028.1), "bankheist": (14.2, 753.1),
    "battlezone": (2360, 37187.5), "beamrider": (363.9, 16926.5), "berzerk": (123.7, 2630.4),
    "bowling": (23.1, 160.7), "boxing": (0.1, 12.1), "breakout": (1.7, 30.5), "centipede": (2090.9, 12017),
    "choppercommand": (811, 7387.8), "crazyclimber": (10780.5, 35829.4), "defender": (2874.5, 18688.9),
    "demonattack": (152.1, 1971), "doubledunk": (-18.6, -16.4), "enduro": (0, 860.5), "fishingderby": (-91.7, -38.7),
    "freeway": (0, 29.6), "frostbite": (65.2, 4334.7), "gopher": (257.6, 2412.5), "gravitar": (173, 3351.4),
    "hero": (1027, 30826.4), "icehockey": (-11.2, 0.9), "jamesbond": (29, 302.8), "kangaroo": (52, 3035),
    "krull": (1598, 2665.5), "kungfumaster": (258.5, 22736.3), "montezumarevenge": (0, 4753.3),
    "mspacman": (307.3, 6951.6), "namethisgame": (2292.3, 8049), "phoenix": (761.4, 7242.6),
    "pitfall": (-229.4, 6463.7), "pong": (-20.7, 14.6), "privateeye": (24.9, 69571.3), "qbert": (163.9, 13455),
    "riverraid": (1338.5, 17118), "roadrunner": (11.5, 7845), "robotank": (2.2, 11.9), "seaquest": (68.4, 42054.7),
    "skiing": (-17098.1, -4336.9), "solaris": (1236.3, 12326.7), "spaceinvaders": (148, 1668.7),
    "stargunner": (664, 10250), "surround": (-10, 6.5), "tennis": (-23.8, -8.3), "timepilot": (3568, 5229.2),
    "tutankham": (11.4, 167.6), "upndown": (533.4, 11693.2), "venture": (0, 1187.5),
    "videopinball": (16256.9, 17667.9), "wizardofwor": (563.5, 4756.5), "yarsrevenge": (3092.9, 54576.9),
    "zaxxon": (32.5, 9173.3),
}  # fmt: skip
# The lowest and highest scores in easy and in hard mode, from Cobbe et al. 2020, arXiv 1912.01588, appendix C.
PROCGEN_SCORES = {
    "bigfish": ((1, 40), (0, 40)), "bossfight": ((0.5, 13), (0.5, 13)), "caveflyer": ((3.5, 12), (2, 13.4)),
    "chaser": ((0.5, 13), (0.5, 14.2)), "climber": ((2, 12.6), (1, 12.6)), "coinrun": ((5, 10), (5, 10)),
    "dodgeball": ((1.5, 19), (1.5, 19)), "fruitbot": ((-1.5, 32.4), (-0.5, 27.2)), "heist": ((3.5, 10), (2, 10)),
    "jumper": ((3, 10), (1, 10)), "leaper": ((3, 10), (1.5, 10)), "maze": ((5, 10), (4, 10)),
    "miner": ((1.5, 13), (1.5, 20)), "ninja": ((3.5, 10), (2, 10)), "plunder": ((4.5, 30), (3, 30)),
    "starpilot": ((2.5, 64), (1.5, 35)),
}  # fmt: skip


class Rules(NamedTuple):
    rom: str
    skips: tuple[int, ...]
    sticky: float


@cache
def atari_roms() -> dict[str, str]:
    """The names of ale-py's games, by the same without underscores. They are read without loading the emulator."""
    package = importlib.util.find_spec("ale_py")
    if package is None or package.origin is None:
        return {}
    listing = Path(package.origin).parent / "roms" / "md5.json"
    roms = (Path(file).stem for file in json.loads(listing.read_bytes()))
    return {rom.replace("_", ""): rom for rom in roms}


def atari_game(env_id: str) -> str | None:
    match = ATARI_ID.fullmatch(env_id)
    if match is None:
        return None
    if not atari_roms() and (match[2] or env_id.upper().startswith("ALE/")):
        return match[1].lower()  # so that the error is about the missing emulator
    return atari_roms().get(match[1].lower())


def atari_ids() -> list[str]:
    names = [rom.title().replace("_", "") for rom in atari_roms().values()]
    forms = ("{}Deterministic-v4", "{}NoFrameskip-v4", "{}-v4", "ALE/{}-v5")
    return [form.format(name) for name in names for form in forms]


def _rules(rom: str, match: re.Match[str]) -> Rules:
    variant, version = (match[2] or "").lower(), match[3]
    skips: tuple[int, ...] = (4,) if version == "5" else (2, 3, 4)
    if variant == "noframeskip":
        skips = (1,)
    elif variant == "deterministic":
        skips = (3,) if match[1].lower() == "spaceinvaders" else (4,)  # as in Gym: at 4 the lasers are invisible
    return Rules(rom, skips, 0.0 if version == "4" else 0.25)


def parse_id(env_id: str) -> Rules | None:
    """The rules of an Atari id, or None for any other id."""
    match = ATARI_ID.fullmatch(env_id)
    return _rules(rom, match) if match and (rom := atari_roms().get(match[1].lower())) else None


def kept_rows(settings: EnvSettings) -> tuple[int, int] | None:
    """The rows of the screen that the agent sees, or None for all of them."""
    if settings.atari_rows == "pong-playfield":
        return PONG_PLAYFIELD if atari_game(settings.id) == "pong" else None
    return settings.atari_rows


def atari_protocol(settings: EnvSettings) -> str:
    """All that a reader needs to know to compare a score with a published one."""
    match, own = ATARI_ID.fullmatch(settings.id), settings.atari
    assert match
    _, skips, sticky = _rules("", match)
    repeats = f"{skips[0]} to {skips[-1]}" if len(skips) > 1 else str(skips[0])
    is_cut = settings.max_steps is not None and settings.max_steps * skips[0] < MAX_FRAMES
    terms = [
        f"sticky actions of {sticky:g}" if sticky else "no sticky actions",
        f"up to {own.noop_starts} no-op starts" if own.noop_starts else "no no-op starts",
        "all 18 actions" if own.full_actions else "the minimal action set",
        f"an action repeat of {repeats}",
        *["the maximum of the last two frames"] * own.max_of_frames,
        *["a cropped screen"] * (kept_rows(settings) not in (None, (0, 210))),
        *["a signal at each lost life"] * own.life_signal,
        f"games cut off at {settings.max_steps:,} steps" if is_cut else f"whole games of up to {MAX_FRAMES:,} frames",
    ]
    return ", ".join(terms)


def atari_scores(game: str, _settings: EnvSettings) -> tuple[float, float] | None:
    return RANDOM_AND_HUMAN.get(game.replace("_", ""))


def procgen_game(env_id: str) -> str | None:
    folded = env_id.strip().casefold()
    match = PROCGEN_ID.fullmatch(folded)
    # A bare `Maze-v0` is more likely the user's own.
    if match and match[1] in PROCGEN_SCORES and (folded == match[1] or folded.startswith("procgen")):
        return match[1]
    return None


def procgen_scores(game: str, settings: EnvSettings) -> tuple[float, float] | None:
    mode = settings.procgen.distribution_mode
    return PROCGEN_SCORES[game][mode == "hard"] if mode in ("easy", "hard") else None
