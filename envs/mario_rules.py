"""What Mario's two emulators share: the 14 actions and the repeat of Pathak et al. 2017. Nothing here loads either."""

from rlaunch.common.references import import_object
from rlaunch.envs.base import Game
from rlaunch.envs.families import require_packages
from rlaunch.envs.observations import ImageReader
from rlaunch.envs.settings import EnvSettings

REPEAT = 6
A, B, START, UP, DOWN, LEFT, RIGHT = 1, 2, 8, 16, 32, 64, 128  # the bits of the controller's byte
ACTIONS = (UP, DOWN, *(way | keys for way in (0, LEFT, RIGHT) for keys in (0, A, B, A | B)))
WRAPPED_X = 2**15  # Mario's position wraps around at the left edge


def screen_reader(shape: tuple[int, ...], settings: EnvSettings) -> ImageReader:
    """Green is near enough to grey, and costs no arithmetic."""
    return ImageReader(shape=shape, axes="hwc", size=settings.size, grey=None if settings.colour else "green")


def make_game(name: str, settings: EnvSettings, _seed: int, _render: bool) -> Game:
    if settings.mario.emulator == "nes-py":
        require_packages(settings.id, ["nes_py"], "mario")
        return import_object("rlaunch.envs.mario:MarioGame")(name, settings)
    require_packages(settings.id, ["stable_retro"], "mario")
    return import_object("rlaunch.envs.mario_retro:RetroMarioGame")(name, settings)
