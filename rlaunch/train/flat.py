"""An agent's weights as one vector, so that sending or updating them is one operation."""

import torch
from torch import Tensor, nn


def _view_like(flat: Tensor, offset: int, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), offset)


class FlatWeights:
    """`values` holds the trainable parameters and then the other tensors; `gradient` matches the former."""

    def __init__(self, module: nn.Module) -> None:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.named = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters = list(self.named.values())
        frozen = [p for p in module.parameters() if not p.requires_grad]
        others = [t for t in (*frozen, *module.buffers()) if t.dtype == torch.float32]
        self.values = self.parameters[0].new_empty(sum(t.numel() for t in (*self.parameters, *others)))
        self.gradient = self.values.new_zeros(sum(p.numel() for p in self.parameters))
        offset = 0
        for tensor in (*self.parameters, *others):
            tensor.data = _view_like(self.values, offset, tensor).copy_(tensor.detach())
            if tensor.requires_grad:
                tensor.grad = _view_like(self.gradient, offset, tensor)
            offset += tensor.numel()
        self.trainable = self.values[: len(self.gradient)]
