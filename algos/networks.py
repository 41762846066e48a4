"""Layers that agents share."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlaunch.algos.normalisation import Normaliser, split_parts
from rlaunch.algos.settings import AgentSettings
from rlaunch.algos.settings import Convolution as Layout
from rlaunch.common.errors import UserError
from rlaunch.envs.base import Spaces

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)
MAX_PATCHED_VALUES = 200_000
MAX_GRID_SIDE = 16
SYMBOL_FEATURES = 16
ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "elu": nn.ELU, "tanh": nn.Tanh}


def orthogonal(layer: Layer, gain: float = 2**0.5) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Convolution(nn.Conv2d):
    """A convolution and any max pooling, from `[N, height, width, channels]` to the same layout."""

    def __init__(self, inputs: int, layer: Layout) -> None:
        super().__init__(inputs, layer.channels, layer.kernel, layer.stride, layer.padding)
        self._pool, self._overlap = layer.pool, (layer.kernel / layer.stride) ** 2

    def forward(self, images: Tensor) -> Tensor:
        images = self._convolve(images)
        if self._pool == 1:
            return images
        return functional.max_pool2d(images.permute(0, 3, 1, 2), self._pool).permute(0, 2, 3, 1)

    def _convolve(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled() or images.is_cuda or images.numel() * self._overlap > MAX_PATCHED_VALUES:
            # Both permutations are free, since the memory stays channels-last throughout.
            return super().forward(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        # For a few small images, oneDNN's set-up costs more than copying patches for one product.
        side, stride, padding = self.kernel_size[0], self.stride[0], int(self.padding[0])
        if padding:
            images = functional.pad(images, (0, 0, padding, padding, padding, padding))
        patches = images.unfold(1, side, stride).unfold(2, side, stride).permute(0, 1, 2, 4, 5, 3).flatten(3)
        return functional.linear(patches, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)


class ImpalaStage(nn.Module):
    """A convolution, pooling and two residual blocks (Espeholt et al. 2018), on `[N, height, width, channels]`."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.entry = orthogonal(nn.Conv2d(inputs, channels, 3, padding=1), 1.0)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(),
                orthogonal(nn.Conv2d(channels, channels, 3, padding=1), 1.0),
                nn.ReLU(inplace=True),
                orthogonal(nn.Conv2d(channels, channels, 3, padding=1), 0.5),
            )
            for _ in range(2)
        )

    def forward(self, images: Tensor) -> Tensor:
        features = functional.max_pool2d(self.entry(images.permute(0, 3, 1, 2)), 3, stride=2, padding=1)
        for block in self.blocks:
            features = block(features).add_(features)
        return features.permute(0, 2, 3, 1)


class Keypoints(nn.Module):
    """Where each channel is active: `[N, height, width, channels]` to `[N, 3, channels]`.

    The squared activations are masses. A channel gives the row and the column of their centre, each from -1 to 1, and
    how much there is, from 0 to 1. This serves as a spatial softmax does, in a fifth of its time.
    """

    _places: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        places = torch.cartesian_prod(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), torch.ones(1))
        self.register_buffer("_places", places.T.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        moments = self._places @ images.flatten(1, 2).square()
        return moments / (1 + moments[:, 2:])


class GlobalPool(nn.Module):
    """Each channel's largest value: `[N, height, width, channels]` to `[N, 1, 1, channels]`."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self._sides = (height, width)

    def forward(self, images: Tensor) -> Tensor:
        return functional.max_pool2d(images.permute(0, 3, 1, 2), self._sides).permute(0, 2, 3, 1)


class ImageLayers(nn.Sequential):
    """Convolutions and then any IMPALA stages, keypoints or global pooling, for `[N, *shape]`."""

    def __init__(
        self,
        shape: tuple[int, ...],
        layouts: Sequence[Layout],
        impala: Sequence[int],
        activation: type[nn.Module],
        too_small: str = "agent.convolutions shrink the image to nothing. Raise env.size.",
        keypoints: bool = False,
        global_pool: bool = False,
    ) -> None:
        super().__init__()
        self.shapes = [shape]  # before and after each of `layouts`
        self.widest = math.prod(shape)
        height, width, channels = shape
        for layer in layouts:
            self.append(orthogonal(Convolution(channels, layer))).append(activation())
            channels = layer.channels
            height, width = ((side + 2 * layer.padding - layer.reach) // layer.hop + 1 for side in (height, width))
            if min(height, width) < 1:
                raise UserError(too_small)
            self.shapes.append((height, width, channels))
            self.widest = max(self.widest, height * width * channels * layer.pool**2)
        for stage_channels in impala:
            self.append(ImpalaStage(channels, stage_channels))
            self.widest = max(self.widest, height * width * stage_channels)
            height, width, channels = (height + 1) // 2, (width + 1) // 2, stage_channels
        if impala:
            self.append(activation())
        if keypoints:
            self.append(Keypoints(height, width))
        elif global_pool:
            self.append(GlobalPool(height, width))
            height = width = 1
        self.size = channels * (3 if keypoints else height * width)

    @classmethod
    def of(cls, shape: tuple[int, ...], settings: AgentSettings) -> "ImageLayers":
        activation, keypoints, pool = ACTIVATIONS[settings.activation], settings.keypoints, settings.global_pool
        return cls(shape, settings.convolutions, settings.impala, activation, keypoints=keypoints, global_pool=pool)


class SymbolEmbedding(nn.Module):
    """`[..., channels]` of symbols to `[..., size]`. Each channel has its own table, and the vectors are added."""

    _firsts: Tensor

    def __init__(self, channels: int, symbols: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels * symbols, size) / channels**0.5)
        self.register_buffer("_firsts", torch.arange(channels) * symbols, persistent=False)

    def forward(self, cells: Tensor) -> Tensor:
        return functional.embedding(cells.long() + self._firsts, self.weight).sum(-2)


def _grid_layouts(side: int, first: Sequence[Layout]) -> list[Layout]:
    """After the `first` layers, a large grid is halved by further ones, which see every cell."""
    layouts, side = list(first), side // math.prod(layer.hop for layer in first)
    while first and side > MAX_GRID_SIDE:
        layouts.append(Layout(first[-1].channels, 3, 2, 1))
        side = (side + 1) // 2
    return layouts


class PartLayers(nn.ModuleList):
    """Layers for each of `spaces.parts`, whose features come out side by side. Vectors pass through unchanged."""

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self._spaces, activation = spaces, ACTIVATIONS[settings.activation]
        frames = math.prod(spaces.shape) // sum(part.size for part in spaces.parts)
        self.size = self.widest = 0
        for part in spaces.parts:
            if part.kind == "vector":
                self.append(nn.Sequential())
                self.size += frames * part.size
                continue
            *sides, channels = *part.shape[:2], frames * part.shape[2]
            own = nn.Sequential()
            if part.symbols > 2:
                own.append(SymbolEmbedding(channels, part.symbols, SYMBOL_FEATURES))
                self.widest = max(self.widest, math.prod(sides) * channels * SYMBOL_FEATURES)
                channels = SYMBOL_FEATURES
            if part.kind == "image":
                layers = ImageLayers.of((*sides, channels), settings)
            else:
                layouts = _grid_layouts(max(sides), settings.grid_convolutions)
                too_small = "agent.grid_convolutions shrink the grid to nothing. Give them padding."
                layers = ImageLayers((*sides, channels), layouts, (), activation, too_small)
            self.append(own.append(layers))
            self.size, self.widest = self.size + layers.size, max(self.widest, layers.widest)

    def forward(self, normalised: Tensor) -> Tensor:
        pieces = (piece.movedim(1, -2).flatten(-2) for piece in split_parts(normalised, self._spaces))
        return torch.cat([layers(piece).flatten(1) for layers, piece in zip(self, pieces, strict=True)], 1)


def dense_layers(inputs: int, settings: AgentSettings) -> nn.Sequential:
    layers = nn.Sequential()
    for size, units in pairwise((inputs, *settings.dense)):
        norm = [nn.LayerNorm(units)] if settings.layer_norm else []
        layers.extend([orthogonal(nn.Linear(size, units)), *norm, ACTIVATIONS[settings.activation]()])
    return layers


@torch.no_grad()
def move_towards(target: nn.Module, online: nn.Module, share: float) -> None:
    """Polyak averaging of a target network."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), share)


class Encoder(nn.Module):
    """Observations `[T, B, ...]` to features `[T, B, size]`."""

    mixed_precision = False

    def __init__(self, spaces: Spaces, settings: AgentSettings) -> None:
        super().__init__()
        self.normaliser = Normaliser(spaces, running=settings.normalise == "running")
        self.convolutions: nn.Module = nn.Sequential()
        self.size = spaces.shape[-1]
        self.shapes = [spaces.shape]  # before and after each of `settings.convolutions`, for a lone image
        self.widest = math.prod(spaces.shape)  # the most values that a layer has for one observation
        if spaces.parts:
            self.convolutions = parts = PartLayers(spaces, settings)
            self.size, self.widest = parts.size, max(self.widest, parts.widest)
        elif spaces.is_image:
            self.convolutions = layers = ImageLayers.of(spaces.shape, settings)
            self.size, self.widest, self.shapes = layers.size, layers.widest, layers.shapes
        self.dense, self.size = dense_layers(self.size, settings), (self.size, *settings.dense)[-1]
        for layer in self.modules() if settings.initial_weights == "glorot" else ():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_uniform_(layer.weight)

    def encode(self, normalised: Tensor) -> Tensor:
        """`[N, ...]` to `[N, size]`. Mixed precision ends here: memories, heads and losses need every bit."""
        with torch.autocast(normalised.device.type, torch.bfloat16) if self.mixed_precision else nullcontext():
            return self.dense(self.convolutions(normalised).flatten(1)).float()

    def forward(self, observations: Tensor) -> Tensor:
        return self.encode(self.normaliser(observations.flatten(0, 1))).unflatten(0, observations.shape[:2])


def encoders_of(agent: nn.Module) -> list[Encoder]:
    return [module for module in agent.modules() if isinstance(module, Encoder)]


class Memory(nn.Module):
    """An LSTM that forgets everything when an episode starts."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(inputs, size)
        for weight in (self.cell.weight_ih, self.cell.weight_hh):
            nn.init.orthogonal_(weight)
        for bias in (self.cell.bias_ih, self.cell.bias_hh):
            nn.init.zeros_(bias)

    def initial_state(self, batch: int) -> tuple[Tensor, Tensor]:
        hidden, cell = self.cell.weight_hh.new_zeros(2, batch, self.cell.hidden_size)
        return hidden, cell

    def forward(self, inputs: Tensor, starts: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs `[T, B, size]`, and the last hidden and cell state `[B, size]`."""
        has_start = starts.any(1).tolist() if len(starts) > 1 else [True]  # a traced step cannot branch
        edges = [0, *(t for t in range(1, len(inputs)) if has_start[t]), len(inputs)]
        outputs = []
        # The fused kernel is three times as fast as a loop, so it gets each stretch between starts.
        for begin, end in pairwise(edges):
            if has_start[begin]:
                keep = ~starts[begin].unsqueeze(1)
                hidden, cell = hidden * keep, cell * keep
            if end - begin < 4 or inputs.is_cuda:  # cuDNN would repack the weights at each call
                for t in range(begin, end):
                    hidden, cell = self.cell(inputs[t], (hidden, cell))
                    outputs.append(hidden[None])
            else:
                output, hidden, cell = torch.lstm(
                    inputs[begin:end], (hidden[None], cell[None]), list(self.cell.parameters()),
                    True, 1, 0.0, self.training, False, False,
                )  # fmt: skip
                outputs.append(output)
                hidden, cell = hidden[0], cell[0]
        return torch.cat(outputs), hidden, cell
