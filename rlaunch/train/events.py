"""TensorBoard event files, and the pictures that a worker puts in them."""

import io
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlaunch.envs.base import Array
from rlaunch.envs.batch import Env

CLIP_FRAMES = 150
FIRST_CLIP_SECONDS = 30.0
MAX_SIDE = 320
MAP_SECONDS = 30.0
MAP_ZOOM = 12


class EventFile:
    """Written in the caller's thread, unlike TensorBoard's own writer, so a full disk raises here."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb"))
        self._write(Event(file_version="brain.Event:2"))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())

    def discard_after(self, step: int) -> None:
        """TensorBoard ignores a run's first such marker, so every start must write one."""
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(Event(step=step, summary=Summary(value=values)))

    def add_pictures(self, step: int, tag: str, frames: Sequence[Array]) -> None:
        """Several make a clip."""
        first, *rest = (Image.fromarray(frame) for frame in frames)
        gif = io.BytesIO()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=60, loop=0, optimize=False)
        image = Summary.Image(height=first.height, width=first.width, encoded_image_string=gif.getvalue())
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def flush(self) -> None:
        self._writer.flush()


def draw_visits(visits: Array) -> Array:
    """Walls are black, unvisited floor grey, and the rest from red to yellow as visits grow."""
    heat = np.log1p(visits.clip(0)) / np.log1p(max(visits.max(), 1))
    picture = np.stack([np.full_like(heat, 255), 255 * heat, np.zeros_like(heat)], -1).astype(np.uint8)
    picture[visits == 0], picture[visits < 0] = 110, 0
    return picture.repeat(MAP_ZOOM, 0).repeat(MAP_ZOOM, 1)


class VideoRecorder:
    """Now and then a clip of the first environment, and a map of where all have been."""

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
        frame = self._env.envs[0].render()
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
                if maps := [visits for env in self._env.envs if (visits := env.visits()) is not None]:
                    self._publish(step, "global/map", [draw_visits(np.sum(maps, 0))])
        except Exception as error:  # a broken renderer must not end training
            print(f"TensorBoard will get no pictures: {error}")
            self._clip_due = self._map_due = float("inf")
