"""Frame preprocessing."""

import numpy as np
from PIL import Image

from rlaunch.envs.base import Array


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
