"""Now and then, for TensorBoard: a clip of the first environment, and a map of where the games have been."""

import time
from pathlib import Path

import numpy as np

from rlaunch.envs.base import Array, Env
from rlaunch.train.reporting.events import EventFile

CLIP_FRAMES = 150
FIRST_CLIP_SECONDS = 30.0
MAX_SIDE = 320
MAP_SECONDS = 30.0
MAP_ZOOM = 12


def draw_visits(visits: Array) -> Array:
    """Walls are black, unvisited floor grey, and the rest from red to yellow as visits grow."""
    heat = np.log1p(visits.clip(0)) / np.log1p(max(visits.max(), 1))
    picture = np.stack([np.full_like(heat, 255), 255 * heat, np.zeros_like(heat)], -1).astype(np.uint8)
    picture[visits == 0], picture[visits < 0] = 110, 0
    return picture.repeat(MAP_ZOOM, 0).repeat(MAP_ZOOM, 1)


class VideoRecorder:
    def __init__(self, folder: Path, env: Env, every_seconds: float) -> None:
        self._folder, self._env, self._every_seconds = folder, env, every_seconds
        self._clip_due = self._map_due = time.monotonic() + min(every_seconds, FIRST_CLIP_SECONDS)
        self._frames: list[Array] = []
        self._events: EventFile | None = None

    def _publish(self, step: int, tag: str, frames: list[Array]) -> None:
        self._events = self._events or EventFile(self._folder)
        self._events.add_pictures(step, tag, frames)
        self._events.flush()

    def _film(self, step: int) -> None:
        frame = self._env.games[0].render()
        stride = -(-max(frame.shape) // MAX_SIDE)
        self._frames.append(frame[::stride, ::stride].copy())
        if len(self._frames) == CLIP_FRAMES:
            self._publish(step, "global/clip", self._frames)
            self._frames, self._clip_due = [], time.monotonic() + self._every_seconds

    def observe(self, step: int) -> None:
        now = time.monotonic()
        try:
            if now >= self._clip_due:
                self._film(step)
            if now >= self._map_due:
                self._map_due = now + min(self._every_seconds, MAP_SECONDS)
                if maps := [visits for game in self._env.games if (visits := game.visits()) is not None]:
                    self._publish(step, "global/map", [draw_visits(np.sum(maps, 0))])
        except Exception as error:  # a broken renderer must not end training
            print(f"TensorBoard will get no pictures: {error}")
            self._clip_due = self._map_due = float("inf")
