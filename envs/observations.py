"""From what an environment returns to the frame that an agent sees. play/export.py does the same in torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from PIL import Image

from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array, Part, count_of, sides

Key = tuple[str | int, ...]


def shrink(image: Image.Image, size: tuple[int, int], colour: bool = False) -> Array:
    """A frame as `[height, width, 1]` grey or `[height, width, 3]`, each pixel the mean of the area that it covers."""
    if image.mode != (mode := "RGB" if colour else "L"):
        image = image.convert(mode)
    height, width = size
    if image.height % height == 0 and image.width % width == 0:
        image = image.reduce((image.width // width, image.height // height))  # twice as fast as resize
    else:
        # Each pass rounds, and left to itself Pillow orders the two by the shape and by its own version.
        image = image.resize((width, image.height), Image.Resampling.BOX).resize((width, height), Image.Resampling.BOX)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1)


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Reads one array of an observation. This plain kind passes it on as it is."""

    key: Key = ()  # where it is in a Dict or Tuple
    shape: tuple[int, ...]  # as the environment gives it
    dtype: str = "float32"

    @property
    def name(self) -> str:
        return ".".join(map(str, self.key))

    @property
    def part(self) -> Part:
        return Part(self.name, "image" if len(self.shape) == 3 else "vector", self.shape)

    def pick(self, observation: Any) -> Any:
        for step in self.key:
            observation = observation[step]
        return observation

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) == math.prod(self.shape) if len(self.shape) < 2 else shape == self.shape

    def read(self, value: Any) -> Array:
        return np.asarray(value, self.dtype)

    def describe(self) -> str:
        return self.part.describe()


@dataclass(frozen=True, kw_only=True)
class VectorReader(Reader):
    @property
    def part(self) -> Part:
        return Part(self.name, "vector", (math.prod(self.shape),))

    def read(self, value: Any) -> Array:
        return np.asarray(value, np.float32).ravel()


@dataclass(frozen=True, kw_only=True)
class MaskReader(VectorReader):
    """Which choices are legal. Where none is, as at an episode's end, all count as legal."""

    choices: tuple[int, ...]
    is_apart: bool = False  # it comes beside the observation, and not in it

    def read(self, value: Any) -> Array:
        if isinstance(value, tuple | list) and len(value) == len(self.choices) > 1:
            value = np.concatenate([np.ravel(part) for part in value])
        legal, first = np.asarray(value, bool).ravel().astype(np.float32), 0
        if len(legal) != sum(self.choices):
            raise UserError(
                f"The action mask has {len(legal)} entries, and the action space has {sum(self.choices)} choices. "
                "Correct it, or add `--set env.action_masks=false`."
            )
        for count in self.choices:
            if not legal[first : first + count].any():
                legal[first : first + count] = 1
            first += count
        return legal

    def describe(self) -> str:
        return "which actions are legal"


@dataclass(frozen=True, kw_only=True)
class ChoiceReader(Reader):
    """Whole numbers that stand for choices, each as a one-hot vector."""

    starts: tuple[int, ...]
    counts: tuple[int, ...]

    @property
    def part(self) -> Part:
        return Part(self.name, "vector", (sum(self.counts),))

    def read(self, value: Any) -> Array:
        result, offset = np.zeros(sum(self.counts), np.float32), 0
        choices = [value] if type(value) is int else np.ravel(value).tolist()
        for choice, start, count in zip(choices, self.starts, self.counts, strict=True):
            result[offset + int(choice) - start] = 1
            offset += count
        return result

    def describe(self) -> str:
        if len(self.counts) == 1:
            return f"one of {self.counts[0]} values"
        return f"{len(self.counts)} choices"


@dataclass(frozen=True, kw_only=True)
class FlatteningReader(Reader):
    """For a space that only Gymnasium knows how to flatten. `shape` is that of the result."""

    flatten: Callable[[Any], Any] = field(compare=False)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return True

    def read(self, value: Any) -> Array:
        return np.asarray(self.flatten(value), np.float32)


@dataclass(frozen=True, kw_only=True)
class PlaneReader(Reader):
    """An array with a height and a width. `axes` names its axes, from n (a stack of frames), h, w and c."""

    axes: str

    def length(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @cached_property
    def order(self) -> list[int]:
        return [self.axes.index(axis) for axis in "hwnc" if axis in self.axes]

    @cached_property
    def _lengths(self) -> list[int]:
        return [self.length(axis) for axis in "hwnc"]

    def arranged(self, value: Any) -> Array:
        """As `[height, width, frames, channels]`."""
        return np.asarray(value).transpose(self.order).reshape(self._lengths)


@dataclass(frozen=True, kw_only=True)
class GridReader(PlaneReader):
    """Cells that hold symbols or numbers, kept at their size. Symbols are counted from `lowest`, and clipped."""

    symbols: int = 0
    lowest: int = 0

    @property
    def part(self) -> Part:
        shape = (self.length("h"), self.length("w"), self.length("n") * self.length("c"))
        return Part(self.name, "grid", shape, self.symbols)

    def read(self, value: Any) -> Array:
        cells = self.arranged(value)
        cells = cells.reshape(*cells.shape[:2], -1)
        if not self.symbols:
            return cells.astype(np.float32, copy=False)
        if self.lowest or cells.dtype != np.uint8:
            cells = np.maximum(cells.astype(np.int64) - self.lowest, 0)
        return np.minimum(cells, self.symbols - 1).astype(np.uint8, copy=False)

    def clips(self, value: Any) -> bool:
        return bool(self.symbols and not self.lowest <= np.min(value) <= np.max(value) < self.lowest + self.symbols)


@dataclass(frozen=True, kw_only=True)
class ImageReader(PlaneReader):
    """Pictures, cropped to `rows` and resized. Their channels are kept, or made one as `grey` says."""

    dtype: str = "uint8"
    size: tuple[int, int]
    grey: Literal["luminance", "mean", "green"] | None = None
    rows: tuple[int, int] | None = None

    @property
    def part(self) -> Part:
        return Part(self.name, "image", (*self.size, self.length("n") * (1 if self.grey else self.length("c"))))

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or (self.grey is not None and self.axes == "hwc" and shape == self.shape[:2])

    def read(self, value: Any) -> Array:
        value = np.asarray(value, np.uint8)
        pictures = value[..., None, None] if value.ndim == 2 else self.arranged(value)
        pictures = pictures[slice(*self.rows)] if self.rows else pictures
        if self.grey == "mean":
            pictures = pictures.mean(axis=3, keepdims=True).astype(np.uint8)
        elif self.grey == "green":
            pictures = pictures[..., 1:2] if pictures.shape[3] == 3 else pictures
        if pictures.shape[:2] == self.size and (self.grey is None or pictures.shape[3] == 1):
            return pictures.reshape(*self.size, -1).copy()
        if pictures.shape[2:] == (1, 1):  # the usual case, which needs none of the stacking below
            return shrink(Image.fromarray(np.ascontiguousarray(pictures[..., 0, 0])), self.size)
        if pictures.shape[3] == 3:
            layers, colour = pictures.swapaxes(0, 2).swapaxes(1, 2), self.grey is None
        else:
            layers, colour = np.moveaxis(pictures.reshape(*pictures.shape[:2], -1), 2, 0), False
        return np.concatenate([shrink(Image.fromarray(layer), self.size, colour) for layer in layers], 2)

    def describe(self) -> str:
        source = f"{self.length('h')}x{self.length('w')}"
        if self.rows and self.rows != (0, self.length("h")):
            source = f"rows {self.rows[0]} to {self.rows[1]} of {source}"
        seen = self.part.shape
        tone = "grey" if self.grey or self.length("c") == 1 else "colour" if self.length("c") == 3 else ""
        text = f"{sides(seen)} {tone} image" if tone else f"{sides(seen)} image of {seen[2]} channels"
        if self.length("n") > 1:
            text = f"a stack of {count_of(self.length('n'), 'frame')}, each {text}"
        return text if source == f"{seen[0]}x{seen[1]}" else f"{text} (from {source})"


class Observer:
    """Makes one frame of a whole observation.

    A lone image or grid of symbols stays `[height, width, channels]`. Anything else is packed into one float32 vector,
    so that training loops carry every observation alike; `parts` tells the encoder how to take it apart again.
    An action mask is the last of the readers, and so of the frame.
    """

    def __init__(self, readers: Sequence[Reader], left_out: Sequence[Reader] = ()) -> None:
        self.readers, self.left_out = readers, left_out
        self.mask = readers[-1] if isinstance(readers[-1], MaskReader) else None
        self.takes_mask = bool(self.mask and self.mask.is_apart)
        self._within = readers[:-1] if self.takes_mask else readers
        # Then a whole batch's observations become its frames in one step.
        self.is_plain_vector = len(readers) == 1 and type(readers[0]) is VectorReader and not readers[0].key
        parts = tuple(reader.part for reader in readers)
        kinds = [part.kind for part in parts]
        self.is_packed = len(parts) > 1 or (kinds == ["grid"] and not parts[0].symbols)
        self.parts = () if set(kinds) == {"vector"} or kinds == ["image"] else parts
        # Earlier frames add nothing where the environment has stacked them already.
        self.wants_frames = any(
            part.kind != "vector" and not (isinstance(reader, PlaneReader) and reader.length("n") > 1)
            for reader, part in zip(readers, parts, strict=True)
        )

    def values(self, observation: Any, mask: Any = None) -> list[Any]:
        """What each reader reads. `mask` is for an observer that `takes_mask`."""
        return [*(reader.pick(observation) for reader in self._within), *[mask] * self.takes_mask]

    def frame(self, observation: Any, mask: Any = None) -> Array:
        if not self.is_packed:
            reader = self.readers[0]
            return reader.read(reader.pick(observation) if reader.key else observation)
        pieces = [
            reader.read(value).ravel()
            for reader, value in zip(self.readers, self.values(observation, mask), strict=True)
        ]
        return np.concatenate(pieces, dtype=np.float32)

    def check(self, observation: Any) -> None:
        """Refuses an observation that is not of the space which the readers were made for."""
        for reader in self._within:
            label = f"The observation's part '{reader.name}'" if reader.key else "The observation"
            try:
                value = reader.pick(observation)
                shape = () if isinstance(reader, FlatteningReader) else np.shape(value)
            except (LookupError, TypeError, ValueError):
                raise UserError(f"{label} is missing or is no array. It must match `observation_space`.") from None
            if not reader.accepts(shape):
                raise UserError(f"{label} has the shape {shape}, but `observation_space` says {reader.shape}.")

    def describe(self) -> str:
        return ", ".join(f"{reader.name}: " * bool(reader.key) + reader.describe() for reader in self.readers)
