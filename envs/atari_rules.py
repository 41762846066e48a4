"""Atari's old and new ids, and the rules that they stand for. Nothing here loads the emulator."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rlaunch.envs.settings import ATARI_SCREEN_ROWS, EnvSettings

MAX_FRAMES = 108_000
ATARI_ID = re.compile(r"(?:ALE/)?([a-z0-9]+?)(Deterministic|NoFrameskip)?-v([045])", re.IGNORECASE)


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


def protocol(settings: EnvSettings) -> str:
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
        *["a cropped screen"] * (settings.atari_rows != ATARI_SCREEN_ROWS),
        *["a signal at each lost life"] * own.life_signal,
        f"games cut off at {settings.max_steps:,} steps" if is_cut else f"whole games of up to {MAX_FRAMES:,} frames",
    ]
    return ", ".join(terms)
