"""Atari games on ale-py's emulator, under the rules of their ids and of `env.atari`."""

import random
from typing import Any

import gymnasium
import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from ale_py.env import AtariEnv
from PIL import Image

from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array
from rlaunch.envs.batch import Game
from rlaunch.envs.observations import ImageReader, Observer, shrink
from rlaunch.envs.protocols import MAX_FRAMES, kept_rows, parse_id
from rlaunch.envs.settings import AtariSettings, EnvSettings

NOOP = 0


def _wait(ale: ALEInterface, frames: int) -> None:
    for _ in range(frames):
        ale.act(NOOP)
        if ale.game_over():
            ale.reset_game()


class AtariGame(Game):
    def __init__(self, _name: str, settings: EnvSettings, seed: int, _render: bool) -> None:
        rules = parse_id(settings.id)
        assert rules
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._protocol = own = settings.atari
        # The emulator's own repeat is faster, but hides the frames within a step.
        fixed_skip = len(rules.skips) == 1 and not (own.max_of_frames or own.noop_starts)
        self._ale = ALEInterface()
        self._ale.setInt("random_seed", seed % 2**31)
        self._ale.setInt("frame_skip", rules.skips[0] if fixed_skip else 1)
        self._ale.setInt("max_num_frames_per_episode", MAX_FRAMES)
        self._ale.setFloat("repeat_action_probability", rules.sticky)
        rom = roms.get_rom_path(rules.rom)
        assert rom
        self._ale.loadROM(rom)
        buttons = self._ale.getLegalActionSet() if own.full_actions else self._ale.getMinimalActionSet()
        self._buttons = [button.value for button in buttons]
        self.actions = len(self._buttons)
        self._repeats = None if fixed_skip else rules.skips
        self._random = random.Random(seed)
        shape = (*self._ale.getScreenDims(), 3)
        self._screen, self._earlier = np.empty((2, *shape[: 3 if settings.colour else 2]), np.uint8)
        top, bottom = kept_rows(settings) or (0, shape[0])
        if top >= shape[0]:
            raise UserError(f"env.atari_rows: the screen of {settings.id} has {shape[0]} rows. Keep some of those.")
        rows = self._screen[top:bottom]
        # It shares the screen's memory.
        self._playfield = None if settings.colour else Image.frombuffer("L", rows.shape[::-1], rows, "raw", "L", 0, 1)
        self._size, self._colour = settings.size, settings.colour
        reader = ImageReader(
            shape=shape, axes="hwc", size=settings.size, rows=(top, min(bottom, shape[0])),
            grey=None if settings.colour else "luminance",
        )  # fmt: skip
        self.observer, self._reader = Observer([reader]), reader

    def _grab(self, screen: Array) -> None:
        # The emulator's own grey is the reader's, and much faster.
        (self._ale.getScreenRGB if self._colour else self._ale.getScreenGrayscale)(screen)

    def _frame(self, pooled: bool = False) -> Array:
        self._grab(self._screen)
        if pooled:
            np.maximum(self._screen, self._earlier, out=self._screen)
        return self._reader.read(self._screen) if self._playfield is None else shrink(self._playfield, self._size)

    def reset(self) -> Array:
        self._ale.reset_game()
        if most := self._protocol.noop_starts:
            _wait(self._ale, self._random.randint(1, most))
        self._lives, self.lost_life = self._ale.lives(), False
        return self._frame()

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        ale, button, pooled = self._ale, self._buttons[action], self._protocol.max_of_frames
        reward = 0
        if self._repeats is not None:
            for _ in range(self._random.choice(self._repeats) - 1):
                reward += ale.act(button)
        if pooled:
            self._grab(self._earlier)
        reward += ale.act(button)
        if self._protocol.life_signal:
            before, self._lives = self._lives, ale.lives()
            self.lost_life = self._lives < before
        return self._frame(pooled), reward, ale.game_over(with_truncation=False), ale.game_truncated()

    def render(self) -> Array:
        return self._ale.getScreenRGB()


class _Protocol(gymnasium.Wrapper[Array, Any, Array, Any]):
    """The no-op starts of `AtariGame`, and its signal of a lost life as `info["lost_life"]`."""

    def __init__(self, env: gymnasium.Env[Array, Any], ale: ALEInterface, protocol: AtariSettings) -> None:
        super().__init__(env)
        self._ale, self._protocol, self._lives = ale, protocol, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        screen, info = self.env.reset(seed=seed, options=options)
        if most := self._protocol.noop_starts:
            _wait(self._ale, int(self.np_random.integers(most)) + 1)
            screen = self._ale.getScreenRGB() if screen.ndim == 3 else self._ale.getScreenGrayscale()
        self._lives = self._ale.lives()
        return screen, info

    def step(self, action: Any) -> tuple[Array, Any, bool, bool, dict[str, Any]]:
        screen, reward, terminated, truncated, info = self.env.step(action)
        before, self._lives = self._lives, self._ale.lives()
        lost_life = self._protocol.life_signal and self._lives < before
        return screen, reward, terminated, truncated, info | {"lost_life": lost_life}


def make_gymnasium_env(_name: str, settings: EnvSettings) -> Any:
    rules = parse_id(settings.id)
    assert rules
    skip: Any = rules.skips[0] if len(rules.skips) == 1 else (rules.skips[0], rules.skips[-1] + 1)
    pools = settings.atari.max_of_frames and isinstance(skip, int) and skip > 1
    options: dict[str, Any] = {"full_action_space": settings.atari.full_actions} | settings.options
    env: Any = AtariEnv(
        rules.rom, frameskip=1 if pools else skip, repeat_action_probability=rules.sticky,
        max_num_frames_per_episode=MAX_FRAMES, **options,
    )  # fmt: skip
    return _Protocol(gymnasium.wrappers.MaxAndSkipObservation(env, skip) if pools else env, env.ale, settings.atari)
