"""Atari games on ale-py's emulator, under the rules that their old and new ids stand for."""

import random
import re
from typing import NamedTuple

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from PIL import Image

from rlaunch.envs.base import Array, Game
from rlaunch.envs.images import shrink
from rlaunch.envs.settings import EnvSettings

MAX_FRAMES = 108_000
_ID = re.compile(r"(?:ALE/)?([a-z0-9]+?)(Deterministic|NoFrameskip)?-v([045])", re.IGNORECASE)
_ROMS = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}


class Rules(NamedTuple):
    rom: str
    skips: tuple[int, ...]
    sticky: float


def parse_id(env_id: str) -> Rules | None:
    """The rules of an Atari id, or None for any other id."""
    match = _ID.fullmatch(env_id)
    if not match or match[1].lower() not in _ROMS:
        return None
    rom, variant, version = _ROMS[match[1].lower()], (match[2] or "").lower(), match[3]
    skips: tuple[int, ...] = (4,) if version == "5" else (2, 3, 4)
    if variant == "noframeskip":
        skips = (1,)
    elif variant == "deterministic":
        skips = (3,) if rom == "space_invaders" else (4,)  # as in Gym: at 4 the lasers are invisible
    return Rules(rom, skips, 0.0 if version == "4" else 0.25)


def known_ids() -> list[str]:
    names = [rom.title().replace("_", "") for rom in _ROMS.values()]
    forms = ("{}Deterministic-v4", "{}NoFrameskip-v4", "{}-v4", "ALE/{}-v5")
    return [form.format(name) for name in names for form in forms]


class AtariGame(Game):
    def __init__(self, rules: Rules, settings: EnvSettings, seed: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        fixed_skip = len(rules.skips) == 1
        self._ale = ALEInterface()
        self._ale.setInt("random_seed", seed % 2**31)
        self._ale.setInt("frame_skip", rules.skips[0] if fixed_skip else 1)
        self._ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self._ale.setFloat("repeat_action_probability", rules.sticky)
        rom = roms.get_rom_path(rules.rom)
        assert rom
        self._ale.loadROM(rom)
        self._buttons = [button.value for button in self._ale.getMinimalActionSet()]
        self.actions = len(self._buttons)
        self._repeats = None if fixed_skip else rules.skips
        self._random = random.Random(seed)
        self._screen = np.empty(self._ale.getScreenDims(), np.uint8)
        rows = self._screen[slice(*settings.atari_rows)]
        self._playfield = Image.frombuffer("L", rows.shape[::-1], rows, "raw", "L", 0, 1)  # shares its memory
        self._size = settings.size

    def _frame(self) -> Array:
        self._ale.getScreenGrayscale(self._screen)
        return shrink(self._playfield, self._size)

    def reset(self) -> Array:
        self._ale.reset_game()
        return self._frame()

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        ale, button = self._ale, self._buttons[action]
        if self._repeats is None:
            reward = ale.act(button)
        else:
            reward = sum(ale.act(button) for _ in range(self._random.choice(self._repeats)))
        return self._frame(), reward, ale.game_over(with_truncation=False), ale.game_truncated()

    def render(self) -> Array:
        return self._ale.getScreenRGB()
