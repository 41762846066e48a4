"""Frame preprocessing."""

import numpy as np
from PIL import Image

from rlaunch.envs.base import Array


def shrink(image: Image.Image, size: tuple[int, int]) -> Array:
    """A grey or colour frame as `[height, width, 1]` grey, each pixel the mean of the area that it covers."""
    if image.mode != "L":
        image = image.convert("L")
    height, width = size
    if image.height % height == 0 and image.width % width == 0:
        image = image.reduce((image.width // width, image.height // height))  # twice as fast as resize
    else:
        image = image.resize((width, height), Image.Resampling.BOX)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, 1)
