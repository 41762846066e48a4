"""Atari games on ale-py's emulator, under the rules that their old and new ids stand for."""

import random
from typing import Any, NamedTuple

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from PIL import Image

from rlaunch.common.references import import_object
from rlaunch.envs.base import Array, Game
from rlaunch.envs.families import ATARI_ID, atari_ids, atari_roms
from rlaunch.envs.images import shrink
from rlaunch.envs.observations import ImageReader, Observer
from rlaunch.envs.settings import EnvSettings

MAX_FRAMES = 108_000


class Rules(NamedTuple):
    rom: str
    skips: tuple[int, ...]
    sticky: float


def parse_id(env_id: str) -> Rules | None:
    """The rules of an Atari id, or None for any other id."""
    match = ATARI_ID.fullmatch(env_id)
    if not match or match[1].lower() not in atari_roms():
        return None
    rom, variant, version = atari_roms()[match[1].lower()], (match[2] or "").lower(), match[3]
    skips: tuple[int, ...] = (4,) if version == "5" else (2, 3, 4)
    if variant == "noframeskip":
        skips = (1,)
    elif variant == "deterministic":
        skips = (3,) if rom == "space_invaders" else (4,)  # as in Gym: at 4 the lasers are invisible
    return Rules(rom, skips, 0.0 if version == "4" else 0.25)


known_ids = atari_ids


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
        self._size, self._colour = settings.size, settings.colour
        reader = ImageReader(
            shape=(*self._screen.shape, 3), axes="hwc", size=settings.size, rows=settings.atari_rows,
            grey=None if settings.colour else "luminance",
        )  # fmt: skip
        self.observer, self._reader = Observer([reader]), reader

    def _frame(self) -> Array:
        if self._colour:
            return self._reader.read(self._ale.getScreenRGB())
        # The emulator's own grey is the reader's, and much faster.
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


def make_gymnasium_env(_name: str, settings: EnvSettings) -> Any:
    rules = parse_id(settings.id)
    assert rules
    skip = rules.skips[0] if len(rules.skips) == 1 else (rules.skips[0], rules.skips[-1] + 1)
    return import_object("ale_py.env:AtariEnv")(
        rules.rom, frameskip=skip, repeat_action_probability=rules.sticky, max_num_frames_per_episode=MAX_FRAMES,
        **settings.options,
    )  # fmt: skip


def make_game(_name: str, settings: EnvSettings, seed: int, _render: bool) -> Game:
    rules = parse_id(settings.id)
    assert rules
    return AtariGame(rules, settings, seed)
