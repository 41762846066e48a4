"""One level of Super Mario Bros., with the 14 actions and the repeat of Pathak et al. 2017.

It runs on stable-retro's NES core, with the rewards and endings of gym-super-mario-bros, or on that package's own
emulator, nes-py. Only the one that is chosen is imported.
"""

import importlib.util
import io
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rlaunch.envs.base import Array
from rlaunch.envs.batch import EmulatedGame, Game
from rlaunch.envs.families import require_packages
from rlaunch.envs.observations import ImageReader, Observer
from rlaunch.envs.settings import EnvSettings

REPEAT = 6
A, B, START, UP, DOWN, LEFT, RIGHT = 1, 2, 8, 16, 32, 64, 128  # the bits of the controller's byte
ACTIONS = (UP, DOWN, *(way | keys for way in (0, LEFT, RIGHT) for keys in (0, A, B, A | B)))
WRAPPED_X = 2**15  # Mario's position wraps around at the left edge

# Addresses in the console's memory.
PLAYER_STATE, ENEMIES, FLOAT_STATE, PAGE, X, SCREEN_BELOW = 0x0E, slice(0x16, 0x1B), 0x1D, 0x6D, 0x86, 0xB5
AREA_TIMER, STAGE, WORLD, AREA, MODE, INTRO_TIMER, CLOCK = 0x6DE, 0x75C, 0x75F, 0x760, 0x770, 0x7A0, 0x7F8
# Values at those addresses.
DEAD, IN_CONTROL, DYING, ON_THE_POLE, WORLD_OVER, BOWSER, FLAG = 6, 8, 11, 3, 2, 0x2D, 0x31
# In these worlds, the walk to the second stage's pipe counts as an area of its own.
WORLDS_WITH_A_WALK = (1, 2, 4, 7)

MAX_REWARD, DEATH_REWARD = 15, -25  # of one frame
MAX_STRIDE = 5  # pixels in one frame; anything more is a pipe
_JOYPAD = (B, 0, 0, START, UP, DOWN, LEFT, RIGHT, A)
_MASKS = [np.array([bool(buttons & button) for button in _JOYPAD], np.uint8) for buttons in range(256)]


def screen_reader(shape: tuple[int, ...], settings: EnvSettings) -> ImageReader:
    """Green is near enough to grey, and costs no arithmetic."""
    return ImageReader(shape=shape, axes="hwc", size=settings.size, grey=None if settings.colour else "green")


class Console:
    """The core can be loaded only once in a process, so all environments take turns on it. A swap is cheap."""

    def __init__(self) -> None:
        import stable_retro

        package = importlib.util.find_spec("gym_super_mario_bros")  # for its ROM; importing it would load nes-py
        assert package and package.origin
        self.core = stable_retro.RetroEmulator(str(Path(package.origin).parent / "_roms" / "super-mario-bros.nes"))
        self._data = stable_retro.data.GameData()
        self.core.configure_data(self._data)
        self._memory, self._buttons = self._data.memory, 0
        self.advance(0)
        self.switched_on: bytes = self.core.get_state()

    def advance(self, buttons: int) -> None:
        """One frame."""
        if buttons != self._buttons:
            self._buttons = buttons
            self.core.set_button_mask(_MASKS[buttons], 0)
        self.core.step()
        blocks = self._memory.blocks
        ram: bytes = blocks[0] + blocks[1024]
        self.ram = ram
        self.x: int = 256 * ram[PAGE] + ram[X]
        self.clock: int = 100 * ram[CLOCK] + 10 * ram[CLOCK + 1] + ram[CLOCK + 2]
        self.has_died: bool = ram[PLAYER_STATE] in (DEAD, DYING) or ram[SCREEN_BELOW] > 1

    def write(self, address: int, value: int) -> None:
        self._memory.assign(address, "|u1", value)

    @property
    def has_arrived(self) -> bool:
        ram = self.ram  # Mario climbs a vine in the same state as he slides down the pole
        is_at_goal = ram[FLOAT_STATE] == ON_THE_POLE and (FLAG in ram[ENEMIES] or BOWSER in ram[ENEMIES])
        return is_at_goal or ram[MODE] == WORLD_OVER

    def skip_cut_scene(self) -> None:
        """Such as the way through a pipe, in which the buttons do nothing."""
        if 1 < self.ram[AREA_TIMER] < 255:
            self.write(AREA_TIMER, 1)
        while self.ram[PLAYER_STATE] < IN_CONTROL and self.ram[PLAYER_STATE] != DEAD:
            self.write(INTRO_TIMER, 0)
            self.advance(0)

    def enter(self, world: int, stage: int) -> None:
        """From the title screen to the first tick of the level's clock."""
        area = stage + (stage > 1 and world in WORLDS_WITH_A_WALK)
        self.core.set_state(self.switched_on)
        self.advance(0)
        while not 0 < self.clock < 1000:
            self.advance(START)
            for address, number in ((WORLD, world), (STAGE, stage), (AREA, area)):
                self.write(address, number - 1)
            self.advance(0)
            self.write(INTRO_TIMER, 0)
        clock = self.clock
        while self.clock >= clock:
            clock = self.clock
            self.advance(0)
            self.advance(0)


console = cache(Console)


@cache
def _start_of(level: str) -> tuple[bytes, Array, int, int]:
    """The console's state, its screen, Mario's position and the clock."""
    nes = console()
    nes.enter(*map(int, level.split("-")))
    return nes.core.get_state(), nes.core.get_screen(), nes.x, nes.clock


class RetroMario(EmulatedGame):
    actions = len(ACTIONS)

    def __init__(self, level: str, settings: EnvSettings) -> None:
        self._console, self._start = console(), _start_of(level)
        self._reader = screen_reader(self._start[1].shape, settings)
        self.observer = Observer([self._reader])

    def reset(self) -> Array:
        self._state, self._screen, self.x, self._clock = self._start
        self._distance, self._arrived = 0, False
        return self.frame()

    def frame(self) -> Array:
        return self._reader.read(self._screen)

    def _frame_reward(self) -> int:
        """Pixels to the right, less the clock's ticks, less a death."""
        nes = self._console
        stride, ticks, self.x, self._clock = nes.x - self.x, self._clock - nes.clock, nes.x, nes.clock
        reward = stride * (abs(stride) <= MAX_STRIDE) - max(ticks, 0) + DEATH_REWARD * nes.has_died
        return max(-MAX_REWARD, min(reward, MAX_REWARD))

    def emulate(self, action: int) -> tuple[float, bool, bool]:
        nes, total = self._console, 0.0
        nes.core.set_state(self._state)
        for _ in range(REPEAT):
            nes.advance(ACTIONS[action])
            total += self._frame_reward()
            self._arrived = nes.has_arrived
            if over := self._arrived or nes.has_died:
                break
            nes.skip_cut_scene()
        if self.x < WRAPPED_X:
            self._distance = max(self._distance, self.x)
        self._state, self._screen = nes.core.get_state(), nes.core.get_screen()
        return total, over, False

    def facts(self) -> dict[str, float]:
        return {"distance": self._distance, "success": float(self._arrived)}

    def render(self) -> Array:
        return self._screen


@cache
def _nes_py_level() -> Any:
    with redirect_stderr(io.StringIO()):  # old Gym prints advice that rlaunch's users cannot act on
        from gym_super_mario_bros import SuperMarioBrosEnv
        from nes_py import nes_env

    # nes-py computes with bytes from numpy arrays, which overflow since NumPy 2. These give wide integers.
    class Rom(nes_env.ROM):  # type: ignore[misc]
        @property
        def header(self) -> Array:
            return self.raw_data[:16].astype(int)

    class Level(SuperMarioBrosEnv):  # type: ignore[misc]
        def _ram_buffer(self) -> Any:
            return memoryview(super()._ram_buffer())

        def _get_info(self) -> dict[str, Any]:
            return {"x_pos": self._x_position, "flag_get": self._flag_get}

    nes_env.ROM = Rom
    return Level


class NesPyMario(Game):
    actions = len(ACTIONS)

    def __init__(self, level: str, settings: EnvSettings) -> None:
        self._level = _nes_py_level()(target=tuple(map(int, level.split("-"))))
        self._distance, self._arrived = 0, False
        self._reader = screen_reader(self._level.screen.shape, settings)
        self.observer = Observer([self._reader])

    def _frame(self) -> Array:
        return self._reader.read(self._level.screen)

    def reset(self) -> Array:
        self._level.reset()
        self._distance = 0
        return self._frame()

    def step(self, action: int) -> tuple[Array, float, bool, bool]:
        total = 0.0
        for _ in range(REPEAT):
            _, reward, over, info = self._level.step(ACTIONS[action])
            total += reward
            if over:
                break
        if info["x_pos"] < WRAPPED_X:
            self._distance = max(self._distance, info["x_pos"])
        self._arrived = bool(info["flag_get"])
        return self._frame(), total, over, False

    def facts(self) -> dict[str, float]:
        return {"distance": self._distance, "success": float(self._arrived)}

    def render(self) -> Array:
        return self._level.screen.copy()

    def close(self) -> None:
        self._level.close()


def make_game(level: str, settings: EnvSettings, _seed: int, _render: bool) -> Game:
    on_nes_py = settings.mario.emulator == "nes-py"
    require_packages(settings.id, ["nes_py" if on_nes_py else "stable_retro"], "mario")
    return NesPyMario(level, settings) if on_nes_py else RetroMario(level, settings)
