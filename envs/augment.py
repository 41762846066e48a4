"""Augmentations of a batch of images `[B, height, width, channels]`. Each returns a new array.

Sizes are given for 64 x 64 frames, and scale with the image. `random` is part of the network: see algos/ppo.py.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator

from rlaunch.common.errors import UserError
from rlaunch.envs.base import Array
from rlaunch.envs.settings import Augmentation

ROBOT_ROWS = slice(57, 61)
ROBOT_COLOURS = (0x94A2B1, 0xA4B4C6)  # of its head, which nothing else in the game has
_ROWS, _CROSS, _SIDES = range(3)


def _band(side: int, width: int, count: int, random: Generator) -> Array:
    """`[count, side]`: true in `width` lines from a random one in 0..45."""
    first = random.integers(max(46 * side // 64, 1), size=(count, 1))
    return (np.arange(side) >= first) & (np.arange(side) < first + max(width * side // 64, 1))


def _masked(images: Array, random: Generator, kind: int | None) -> Array:
    count, height, width, channels = images.shape
    kinds = random.integers(3, size=(count, 1)) if kind is None else np.full((count, 1), kind)
    margin = random.integers(max(15 * width // 64, 1), size=(count, 1))
    sides = (np.arange(width) < margin) | (np.arange(width) >= width - margin)
    columns = (_band(width, 3, count, random) & (kinds == _CROSS)) | (sides & (kinds == _SIDES))
    # As whole rows of bytes, since numpy is slow when its innermost loop is three bytes long.
    result = images.reshape(count, height, -1) * (~columns).repeat(channels, 1)[:, None].view(np.uint8)
    result[_band(height, 4, count, random) & (kinds != _SIDES)] = 0
    return result.reshape(images.shape)


def _jitter(images: Array, random: Generator) -> Array:
    result = images.copy()
    chosen = np.arange(len(images)), ..., random.integers(images.shape[-1], size=len(images))
    noise = random.integers(50, size=images.shape[:3], dtype=np.uint8)
    result[chosen] = np.minimum(images[chosen], 255 - noise) + noise
    return result


def robot_columns(images: Array) -> Array:
    """Where fruitbot's robot stands in each newest frame: the middle of the pixels in its colours."""
    band = images[:, ROBOT_ROWS, :, -3:].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    matches = np.isin(band, ROBOT_COLOURS).sum(1)
    width, found = images.shape[2], matches.sum(1)
    return np.where(found > 0, matches @ np.arange(width) // np.maximum(found, 1), width // 2)


def _recenter(images: Array, _random: Generator) -> Array:
    count, height, width, channels = images.shape
    canvas = np.zeros((count, height, 2 * width, channels), np.uint8)
    for slot, column in enumerate(robot_columns(images).tolist()):
        canvas[slot, :, width - column : 2 * width - column] = images[slot]
    return canvas


_EFFECTS: dict[str, Callable[[Array, Generator], Array]] = {
    "cutout": partial(_masked, kind=_ROWS),
    "cross": partial(_masked, kind=_CROSS),
    "randcrop": partial(_masked, kind=_SIDES),
    "randcuts": partial(_masked, kind=None),
    "jitter": _jitter,
    "recenter": _recenter,
}


def make_augmenter(name: Augmentation, seed: int, training: bool) -> Callable[[Array], Array] | None:
    if name == "none":
        return None
    random, applies = np.random.default_rng(seed), name in _EFFECTS and (training or name == "recenter")

    def augment(images: Array) -> Array:
        if images.ndim != 4:
            raise UserError(f"env.augment: '{name}' needs images, and this environment gives vectors. Set it to none.")
        return _EFFECTS[name](images, random) if applies else images

    return augment
