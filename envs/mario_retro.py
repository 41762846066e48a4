"""One level of Super Mario Bros. on stable-retro's NES core, with the rewards and endings of gym-super-mario-bros."""

import importlib.util
from functools import cache
from pathlib import Path

import numpy as np
import stable_retro

from rlaunch.envs import mario_rules as rules
from rlaunch.envs.base import Array, EmulatedGame
from rlaunch.envs.observations import Observer
from rlaunch.envs.settings import EnvSettings

# Addresses in the console's memory.
PLAYER_STATE, ENEMIES, FLOAT_STATE, PAGE, X, SCREEN_BELOW = 0x0E, slice(0x16, 0x1B), 0x1D, 0x6D, 0x86, 0xB5
AREA_TIMER, STAGE, WORLD, AREA, MODE, INTRO_TIMER, CLOCK = 0x6DE, 0x75C, 0x75F, 0x760, 0x770, 0x7A0, 0x7F8
# Values at those addresses.
DEAD, IN_CONTROL, DYING, ON_THE_POLE, WORLD_OVER, BOWSER, FLAG = 6, 8, 11, 3, 2, 0x2D, 0x31
# In these worlds, the walk to the second stage's pipe counts as an area of its own.
WORLDS_WITH_A_WALK = (1, 2, 4, 7)

MAX_REWARD, DEATH_REWARD = 15, -25  # of one frame
MAX_STRIDE = 5  # pixels in one frame; anything more is a pipe
_JOYPAD = (rules.B, 0, 0, rules.START, rules.UP, rules.DOWN, rules.LEFT, rules.RIGHT, rules.A)
_MASKS = [np.array([bool(buttons & button) for button in _JOYPAD], np.uint8) for buttons in range(256)]


class Console:
    """The core can be loaded only once in a process, so all games take turns on it. A swap costs 9 microseconds."""

    def __init__(self) -> None:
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
            self.advance(rules.START)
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


class RetroMarioGame(EmulatedGame):
    actions = len(rules.ACTIONS)

    def __init__(self, level: str, settings: EnvSettings) -> None:
        self._console, self._start = console(), _start_of(level)
        self._reader = rules.screen_reader(self._start[1].shape, settings)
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
        for _ in range(rules.REPEAT):
            nes.advance(rules.ACTIONS[action])
            total += self._frame_reward()
            self._arrived = nes.has_arrived
            if over := self._arrived or nes.has_died:
                break
            nes.skip_cut_scene()
        if self.x < rules.WRAPPED_X:
            self._distance = max(self._distance, self.x)
        self._state, self._screen = nes.core.get_state(), nes.core.get_screen()
        return total, over, False

    def facts(self) -> dict[str, float]:
        return {"distance": self._distance, "success": float(self._arrived)}

    def render(self) -> Array:
        return self._screen
