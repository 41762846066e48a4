"""What envs/observations.py does, in torch, so that it can be exported. Pictures come out equal to the last bit."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from rlaunch.common.errors import UserError
from rlaunch.envs.augment import ROBOT_COLOURS, ROBOT_ROWS
from rlaunch.envs.observations import ChoiceReader, FlatteningReader, GridReader, ImageReader, PlaneReader, Reader

# Pillow computes with whole numbers, scaled by these powers of two.
_LUMINANCE, _LUMINANCE_ONE = (19595, 38470, 7471), 2**16
_REDUCE_ONE, _RESIZE_ONE = 2**24, 2**22


def _quotient(values: Tensor, divisor: int) -> Tensor:
    return torch.div(values, divisor, rounding_mode="trunc")


def _windows(length: int, shrunk: int) -> Tensor:
    """`[shrunk, length]`: 1 for each pixel that Pillow's box filter averages."""
    weights = Image.fromarray(np.eye(length, dtype=np.float32)).resize((length, shrunk), Image.Resampling.BOX)
    return torch.from_numpy(np.asarray(weights) > 0).float()


class Shrink(nn.Module):
    """`envs.images.shrink` for whole numbers `[channels, height, width]`."""

    def __init__(self, source: tuple[int, int], size: tuple[int, int]) -> None:
        super().__init__()
        self.rows, self.columns = (nn.Buffer(_windows(*sides)) for sides in zip(source, size, strict=True))
        self.row_weights, self.column_weights = (
            nn.Buffer((_RESIZE_ONE / windows.double().sum(1) + 0.5).long()) for windows in (self.rows, self.columns)
        )
        divides = source[0] % size[0] == 0 and source[1] % size[1] == 0
        self._area = source[0] // size[0] * (source[1] // size[1]) if divides else None

    def forward(self, images: Tensor) -> Tensor:
        sums = images.float() @ self.columns.T
        if self._area:
            weight = int(np.float32(_REDUCE_ONE) / np.float32(self._area))
            return _quotient(((self.rows @ sums).long() + self._area // 2) * weight, _REDUCE_ONE)
        narrow = _quotient(sums.long() * self.column_weights + _RESIZE_ONE // 2, _RESIZE_ONE)
        sums = self.rows @ narrow.float()
        return _quotient(sums.long() * self.row_weights[:, None] + _RESIZE_ONE // 2, _RESIZE_ONE)


def _arranged(reader: PlaneReader, value: Tensor) -> Tensor:
    return value.permute(reader.order).reshape([reader.length(axis) for axis in "hwnc"])


class ImagePart(nn.Module):
    def __init__(self, reader: ImageReader) -> None:
        super().__init__()
        self._reader, self._rows = reader, slice(*reader.rows or (None,))
        self.shrink = Shrink((len(range(reader.length("h"))[self._rows]), reader.length("w")), reader.size)

    def forward(self, value: Tensor) -> Tensor:
        pictures, grey = _arranged(self._reader, value.long())[self._rows], self._reader.grey
        if grey == "luminance":
            weighted = (pictures * pictures.new_tensor(_LUMINANCE)).sum(3)
            pictures = _quotient(weighted + _LUMINANCE_ONE // 2, _LUMINANCE_ONE)
        elif grey == "mean":
            pictures = _quotient(pictures.sum(3), pictures.shape[3])
        elif grey == "green":
            pictures = pictures[..., 1]
        return self.shrink(pictures.flatten(2).permute(2, 0, 1)).permute(1, 2, 0).float()


class Part(nn.Module):
    """Any reader's `read`, with a result in float32."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        if isinstance(reader, FlatteningReader):
            raise UserError(
                f"The observation {reader.name} is of a space that has no fixed arrays, so it cannot be exported. "
                "Use rlaunch.api.load_policy, or train inside gymnasium.wrappers:FlattenObservation."
            )
        self._reader = reader
        self.image = ImagePart(reader) if isinstance(reader, ImageReader) else None

    def forward(self, value: Tensor) -> Tensor:
        reader = self._reader
        if self.image:
            return self.image(value)
        if isinstance(reader, ChoiceReader):
            choices = zip(value.flatten(), reader.starts, reader.counts, strict=True)
            return torch.cat([torch.arange(start, start + count) == chosen for chosen, start, count in choices]).float()
        if isinstance(reader, GridReader):
            cells = _arranged(reader, value.float()).flatten(2)
            return (cells - reader.lowest).clamp(0, reader.symbols - 1) if reader.symbols else cells
        return value.float().reshape(reader.part.shape)


def recenter(image: Tensor) -> Tensor:
    """`env.augment: recenter` for one `[height, width, channels]`."""
    width, band = image.shape[1], image[ROBOT_ROWS, :, -3:].long()
    colours = (band * band.new_tensor([1 << 16, 1 << 8, 1])).sum(-1)
    matches = (colours[..., None] == colours.new_tensor(ROBOT_COLOURS)).long().sum((0, 2))
    total, found = (matches * torch.arange(width)).sum(), matches.sum()
    column = torch.where(found > 0, torch.div(total, found.clamp(min=1), rounding_mode="trunc"), width // 2)
    sources = torch.arange(2 * width) - width + column
    return image.index_select(1, sources.clamp(0, width - 1)) * ((sources >= 0) & (sources < width))[:, None]
