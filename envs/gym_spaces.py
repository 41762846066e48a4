"""What Gymnasium's spaces mean to an agent."""

import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlaunch.common.errors import UserError
from rlaunch.envs.base import ActionKind, ActionSpace
from rlaunch.envs.observations import (
    ChoiceReader,
    FlatteningReader,
    GridReader,
    ImageReader,
    Key,
    MaskReader,
    Observer,
    Reader,
    VectorReader,
)
from rlaunch.envs.settings import EnvSettings
from rlaunch.envs.wrappers import MASK_NAMES

# Below these sides, an array of floats is more likely a table of features than a map.
MIN_PLANE_SIDE = {2: 16, 3: 5, 4: 5}


@dataclass(frozen=True)
class ByteGrids:
    """Bytes declared as 0 to 255 are taken for `symbols` up to `max_side` cells a side, and beyond it for a picture."""

    max_side: int = 16
    symbols: int = 256


def converted(space: Any) -> Any:
    """A space of the old `gym` package in Gymnasium's classes."""
    if isinstance(space, spaces.Space) or "gym" not in sys.modules:
        return space
    old = sys.modules["gym"].spaces
    if isinstance(space, old.Box):
        return spaces.Box(space.low, space.high, space.shape, space.dtype.type)
    if isinstance(space, old.Discrete):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if isinstance(space, old.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    if isinstance(space, old.MultiBinary):
        return spaces.MultiBinary(space.n)
    if isinstance(space, old.Tuple):
        return spaces.Tuple(map(converted, space.spaces))
    if isinstance(space, old.Dict):
        return spaces.Dict([(key, converted(inner)) for key, inner in space.spaces.items()])
    return spaces.Space()


def action_space(space: Any, env_id: str) -> ActionSpace:
    if isinstance(space, spaces.Discrete):
        return ActionSpace.discrete(int(space.n), int(space.start))
    kind: ActionKind
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low, space.high
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_binary", np.zeros(space.shape), np.ones(space.shape)
    else:
        raise UserError(
            f"'{env_id}' has the action space {space}. The built-in agents take Discrete, Box, MultiDiscrete "
            "and MultiBinary actions: add a wrapper to env.wrappers that gives it one of them."
        )
    return ActionSpace(kind, tuple(low.ravel().tolist()), tuple(high.ravel().tolist()), space.shape, str(space.dtype))


def _leaves(space: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield key, space
        return
    for step, inner in space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces):
        yield from _leaves(inner, (*key, step))


def _axes(shape: tuple[int, ...], is_stack: bool) -> str:
    if len(shape) == 2:
        return "hw"
    if len(shape) == 4:
        return "n" + _axes(shape[1:], False)
    if is_stack:
        return "nhw"
    first, middle, last = shape
    if first == middle or (middle != last and last <= first):
        return "hwc"
    return "chw"


def _bounds(space: Any) -> tuple[float, float]:
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.start.min()), int((space.start + space.nvec).max()) - 1
    return float(space.low.min()), float(space.high.max())


def _flat_reader(key: Key, space: Any) -> Reader | None:
    """Gives what Gymnasium's `flatten` gives."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return VectorReader(key=key, shape=space.shape, dtype=str(space.dtype))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        starts, counts = (tuple(np.ravel(numbers).tolist()) for numbers in (space.start, counts))
        return ChoiceReader(key=key, shape=space.shape or (), dtype="int64", starts=starts, counts=counts)
    try:
        return FlatteningReader(key=key, shape=(spaces.flatdim(space),), flatten=partial(spaces.flatten, space))
    except (NotImplementedError, ValueError):
        return None


@dataclass(frozen=True)
class _Rules:
    settings: EnvSettings
    is_stack: bool
    byte_grids: ByteGrids

    def _image(self, key: Key, shape: tuple[int, ...], axes: str) -> Reader:
        if axes == "chw" and shape[0] not in (1, 3):
            axes = "nhw"
        has_colour = "c" in axes and shape[axes.index("c")] == 3
        keeps_channels = self.settings.colour or not has_colour
        return ImageReader(
            key=key, shape=shape, axes=axes, size=self.settings.size, grey=None if keeps_channels else "luminance"
        )

    def _planes(self, key: Key, space: Any) -> Reader | None:
        shape, treatment = space.shape, self.settings.observations
        axes = _axes(shape, self.is_stack)
        sides, (low, high) = [shape[axes.index(axis)] for axis in "hw"], _bounds(space)
        is_bytes, is_whole = space.dtype == np.uint8, not np.issubdtype(space.dtype, np.floating)
        if treatment != "grid" and is_whole and low >= 0 and high <= 255:
            is_picture = is_bytes and high == 255 and max(sides) > self.byte_grids.max_side and min(sides) > 4
            if treatment == "image" or is_picture:
                return self._image(key, shape, axes)
        symbols = int(high - low) + 1 if is_whole and high - low < 256 else 0
        symbols = self.byte_grids.symbols if symbols == 256 else symbols
        is_table = min(sides) < (2 if symbols else MIN_PLANE_SIDE[len(shape)]) or (self.is_stack and len(shape) == 2)
        if is_table and treatment != "grid":
            return None
        lowest = int(low) if symbols else 0
        return GridReader(key=key, shape=shape, dtype=str(space.dtype), axes=axes, symbols=symbols, lowest=lowest)

    def reader(self, key: Key, space: Any) -> Reader | None:
        if isinstance(space, spaces.Text):
            return None
        is_array = isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete)
        has_planes = is_array and 2 <= len(space.shape) <= 4 and self.settings.observations != "vector"
        return (self._planes(key, space) if has_planes else None) or _flat_reader(key, space)


def _legacy_readers(space: Any, settings: EnvSettings) -> list[tuple[Key, Reader | None]]:
    shape: tuple[int, ...] = space.shape or ()
    if space.dtype == np.uint8 and (len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= 4)):
        axes = "hw" if len(shape) == 2 else "chw" if shape[2] > 4 else "hwc"
        has_colour = "c" in axes and shape[axes.index("c")] == 3
        return [
            ((), ImageReader(shape=shape, axes=axes, size=settings.size, grey="luminance" if has_colour else "mean"))
        ]
    return [(key, _flat_reader(key, leaf)) for key, leaf in _leaves(space)]


def _mask_reader(space: Any, actions: ActionSpace, has_mask_apart: bool) -> MaskReader | None:
    within = next(((key, leaf) for key, leaf in _leaves(space) if key and key[-1] in MASK_NAMES and leaf.shape), None)
    if not (within or has_mask_apart):
        return None
    if actions.kind not in ("discrete", "multi_discrete"):
        raise UserError(
            "This environment has an action mask, which the agents follow only for Discrete and MultiDiscrete "
            "actions. Give it one of those spaces, or add `--set env.action_masks=false`."
        )
    if within and (math.prod(within[1].shape) == actions.outputs or not has_mask_apart):
        return MaskReader(key=within[0], shape=within[1].shape, dtype=str(within[1].dtype), choices=actions.choices)
    return MaskReader(
        key=(MASK_NAMES[0],), shape=(actions.outputs,), dtype="bool", choices=actions.choices, is_apart=True
    )


def observer(
    space: Any, actions: ActionSpace, settings: EnvSettings, *, is_stack: bool, has_mask_apart: bool,
    byte_grids: ByteGrids | None,
) -> Observer:  # fmt: skip
    """`is_stack` says that the first axis of every array counts frames."""
    if settings.observations == "legacy":
        found = _legacy_readers(space, settings)
    else:
        rules = _Rules(settings, is_stack, byte_grids or ByteGrids())
        found = [(key, rules.reader(key, leaf)) for key, leaf in _leaves(space)]
    readers = [reader for _, reader in found if reader]
    if not readers:
        raise UserError(
            f"'{settings.id}' has the observation space {space}, which holds no array or number. "
            "Add a wrapper to env.wrappers that turns it into one."
        )
    if settings.action_masks and (mask := _mask_reader(space, actions, has_mask_apart)):
        readers = [*(reader for reader in readers if mask.is_apart or reader.key != mask.key), mask]
    return Observer(readers, [Reader(key=key, shape=()) for key, reader in found if reader is None])
