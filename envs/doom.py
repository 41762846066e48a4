"""ViZDoom's MyWayHome, with the dense, sparse and very sparse starts of Pathak et al. 2017."""

import faulthandler
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import vizdoom
from PIL import Image

from rlaunch.envs.base import Array
from rlaunch.envs.batch import EmulatedGame
from rlaunch.envs.observations import ImageReader, Observer, shrink
from rlaunch.envs.settings import EnvSettings

REPEAT = 4
CELL = 32
# x, y and degrees. `dense` keeps the map's own 17 random starts.
STARTS = {"sparse": (240, -176, 0), "very-sparse": (544, -672, 180)}
_BUTTONS = ("MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "TURN_LEFT_RIGHT_DELTA")
_ACTIONS = ([1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0])
_SHARED_FILES = ("ViZDoomSM", "ViZDoomMQCtr", "ViZDoomMQDoom")


@contextmanager
def _signals_kept() -> Iterator[None]:
    """Puts SIGTERM off, and afterwards takes back the signals that ViZDoom claims."""
    caught: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
        if os.environ.get("PYTHONFAULTHANDLER"):
            faulthandler.disable()
            faulthandler.enable()
        if caught:
            signal.raise_signal(signal.SIGTERM)


def start_engine(seed: int, with_map: bool = False, colour: bool = False) -> Any:
    """Its files are deleted as soon as both sides have them open, so that a kill leaves none."""
    engine = vizdoom.DoomGame()
    engine.load_config(str(Path(vizdoom.scenarios_path, "my_way_home.cfg")))
    engine.set_doom_config_path(os.devnull)
    engine.set_window_visible(False)
    engine.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    engine.set_screen_format(vizdoom.ScreenFormat.RGB24 if colour else vizdoom.ScreenFormat.GRAY8)
    engine.set_available_buttons([getattr(vizdoom.Button, name) for name in _BUTTONS])
    engine.add_game_args("+sv_cheats 1")  # for `warp`
    engine.set_sectors_info_enabled(with_map)
    engine.set_seed(seed)
    with _signals_kept(), tempfile.TemporaryDirectory(prefix="rlaunch-doom-") as folder, chdir(folder):
        earlier = psutil.Process().children()
        engine.init()
        for child in set(psutil.Process().children()).difference(earlier):
            words = child.cmdline()
            for prefix in _SHARED_FILES:
                Path("/dev/shm", prefix + words[words.index("+viz_instance_id") + 1]).unlink(missing_ok=True)
    return engine


class FloorPlan:
    """The map as square cells, each with the number of its room or corridor, or -1."""

    def __init__(self, sectors: list[Any]) -> None:
        walls = [np.array([(line.x1, line.y1, line.x2, line.y2) for line in sector.lines]) for sector in sectors]
        corners = np.concatenate(walls).reshape(-1, 2)
        self._left, self._top = float(corners[:, 0].min()), float(corners[:, 1].max())
        columns, rows = np.ceil(np.ptp(corners, axis=0) / CELL).astype(int)
        self.rooms = np.full((rows, columns), -1)
        # A little off each cell's centre, which could lie on a wall.
        x, y = np.meshgrid(self._left + (np.arange(columns) + 0.51) * CELL, self._top - (np.arange(rows) + 0.51) * CELL)
        for number, lines in enumerate(walls):
            inside = np.zeros(x.shape, bool)
            for x1, y1, x2, y2 in lines[lines[:, 1] != lines[:, 3]]:
                inside ^= ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
            self.rooms[inside] = number

    def cell(self, x: float, y: float) -> tuple[int, int]:
        return int((self._top - y) // CELL), int((x - self._left) // CELL)


@cache
def floor_plan() -> FloorPlan:
    """From an engine of its own, since one that reports the map does so at every step."""
    engine = start_engine(0, with_map=True)
    plan = FloorPlan(engine.get_state().sectors)
    engine.close()
    return plan


class DoomGame(EmulatedGame):
    actions = len(_ACTIONS)

    def __init__(self, variant: str, settings: EnvSettings, seed: int, _render: bool) -> None:
        self._plan, self._engine = floor_plan(), start_engine(seed, colour=settings.colour)
        self._start, self._size, self._colour = STARTS.get(variant), settings.size, settings.colour
        screen = (self._engine.get_screen_height(), self._engine.get_screen_width(), *(3,) * settings.colour)
        self.observer = Observer([ImageReader(shape=screen, axes="hwc"[: len(screen)], size=settings.size)])
        self._visits = np.zeros(self._plan.rooms.shape, np.int64)
        self._cells: set[tuple[int, int]] = set()
        self._arrived = False
        self._screen: Array

    def pose(self) -> tuple[float, float, float]:
        read, names = self._engine.get_game_variable, vizdoom.GameVariable
        return read(names.POSITION_X), read(names.POSITION_Y), read(names.ANGLE)

    def frame(self) -> Array:
        if state := self._engine.get_state():  # there is none once the episode is over
            self._screen = state.screen_buffer
            cell = self._plan.cell(*self.pose()[:2])
            if self._plan.rooms[cell] >= 0:
                self._cells.add(cell)
                self._visits[cell] += 1
        return shrink(Image.fromarray(self._screen), self._size, self._colour)

    def reset(self) -> Array:
        self._engine.new_episode()
        if self._start:
            x, y, degrees = self._start
            self._engine.send_game_command(f"warp {x} {y}")
            self._engine.make_action([0, 0, 0, (self.pose()[2] - degrees + 180) % 360 - 180], 1)
        self._cells.clear()
        return self.frame()

    def emulate(self, action: int) -> tuple[float, bool, bool]:
        reward = self._engine.make_action(_ACTIONS[action], REPEAT)
        self._arrived = reward > 0.5
        return reward, self._arrived, self._engine.is_episode_finished() and not self._arrived

    def facts(self) -> dict[str, float]:
        rooms = self._plan.rooms
        return {
            "success": float(self._arrived),
            "rooms": len({rooms[cell] for cell in self._cells}),
            "cells": len(self._cells),
            "map_share": float((self._visits > 0).sum() / (rooms >= 0).sum()),
        }

    def visits(self) -> Array:
        return np.where(self._plan.rooms >= 0, self._visits, -1)

    def add_visits(self, earlier: Array) -> None:
        self._visits += earlier.clip(0)

    def render(self) -> Array:
        return self._screen

    def close(self) -> None:
        self._engine.close()
