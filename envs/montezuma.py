"""Where the player of Montezuma's Revenge has been. This is only reported: no agent sees it."""

import numpy as np

from rlaunch.envs.atari import AtariGame
from rlaunch.envs.base import Array
from rlaunch.envs.settings import EnvSettings

ROOM, X, Y = 3, 42, 43  # addresses in the RAM
# The row and the column of each room in the pyramid, whose floors have 3, 5, 7 and 9 rooms.
ROOMS = [(floor, column) for floor in range(4) for column in range(3 - floor, 6 + floor)]
CELLS = 8  # along each side of a room
WIDTH, TOP, HEIGHT = 160, 255, 128  # of the player's coordinates, in which y grows upwards


class MontezumaGame(AtariGame):
    def __init__(self, name: str, settings: EnvSettings, seed: int, render: bool) -> None:
        super().__init__(name, settings, seed, render)
        self._visits = np.full((4 * (CELLS + 1) - 1, 9 * (CELLS + 1) - 1), -1)
        for row, column in np.multiply(ROOMS, CELLS + 1):
            self._visits[row : row + CELLS, column : column + CELLS] = 0
        self._ram, self._cells = np.empty(128, np.uint8), set[tuple[int, int, int]]()

    def _frame(self, pooled: bool = False) -> Array:
        self._ale.getRAM(self._ram)
        room, x, y = (self._ram.item(address) for address in (ROOM, X, Y))
        if room < len(ROOMS):
            down, across = min((TOP - y) * CELLS // HEIGHT, CELLS - 1), min(x * CELLS // WIDTH, CELLS - 1)
            self._cells.add((room, down, across))
            self._visits[ROOMS[room][0] * (CELLS + 1) + down, ROOMS[room][1] * (CELLS + 1) + across] += 1
        return super()._frame(pooled)

    def reset(self) -> Array:
        self._cells.clear()
        return super().reset()

    def facts(self) -> dict[str, float]:
        return {
            "rooms": len({room for room, _, _ in self._cells}),
            "cells": len(self._cells),
            "map_share": float((self._visits > 0).sum() / (self._visits >= 0).sum()),
        }

    def visits(self) -> Array:
        return self._visits

    def add_visits(self, earlier: Array) -> None:
        self._visits += earlier.clip(0)


def make_game(name: str, settings: EnvSettings, seed: int, render: bool) -> AtariGame:
    """Any Atari game."""
    return (MontezumaGame if name == "montezuma_revenge" else AtariGame)(name, settings, seed, render)
