"""TensorBoard event files."""

import io
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlaunch.envs.base import Array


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
