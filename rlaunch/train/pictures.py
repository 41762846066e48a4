"""Now and then, a clip of the first environment for TensorBoard."""

import time
from pathlib import Path

from rlaunch.envs.base import Array, Game
from rlaunch.train.events import EventFile

CLIP_FRAMES = 150
FIRST_CLIP_SECONDS = 30.0
MAX_SIDE = 320


class ClipRecorder:
    def __init__(self, folder: Path, game: Game, every_seconds: float) -> None:
        self._folder, self._game, self._every_seconds = folder, game, every_seconds
        self._due = time.monotonic() + min(every_seconds, FIRST_CLIP_SECONDS)
        self._frames: list[Array] = []
        self._events: EventFile | None = None

    def observe(self, step: int) -> None:
        if time.monotonic() < self._due:
            return
        try:
            frame = self._game.render()
            stride = -(-max(frame.shape) // MAX_SIDE)
            self._frames.append(frame[::stride, ::stride].copy())
            if len(self._frames) == CLIP_FRAMES:
                self._events = self._events or EventFile(self._folder)
                self._events.add_clip(step, "global/clip", self._frames)
                self._events.flush()
                self._frames, self._due = [], time.monotonic() + self._every_seconds
        except Exception as error:  # a broken renderer must not end training
            print(f"TensorBoard will get no clips: {error}")
            self._due = float("inf")
