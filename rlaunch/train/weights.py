"""An agent's weights as one vector, so that sending or updating them is one operation."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlaunch.algos.agent import Agent
from rlaunch.algos.curiosity import relative_rate
from rlaunch.algos.optimizers import make_optimizer
from rlaunch.algos.settings import OptimizerSettings
from rlaunch.common.errors import RunError
from rlaunch.runs.rundir import RunDir

# A run that is extended after its rate has annealed to nearly 0 would learn nothing. So its rate climbs to this share
# of the first one, over this share of the added steps.
EXTENSION_SHARE, EXTENSION_WARM_UP = 0.1, 0.1
_BATCH_STATISTICS = ("running_mean", "running_var")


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


class Annealing(NamedTuple):
    """The share of the learning rate that is left. From `share` at the step `start`, it falls in a line to 0."""

    start: float = 0
    share: float = 1

    def at(self, step: int, last_step: int | None) -> float:
        if last_step is None:
            return 1
        progress = min((step - self.start) / max(last_step - self.start, 1), 1)
        regained = max(EXTENSION_SHARE - self.share, 0) * min(progress / EXTENSION_WARM_UP, 1)
        return (1 - progress) * (self.share + regained)


class Updater:
    """Applies gradients to an agent with the profile's optimizer."""

    def __init__(self, agent: Agent, settings: OptimizerSettings, last_step: int | None = None) -> None:
        self._last_step, self.annealing = last_step if settings.anneal else None, Annealing()
        self.agent, self._settings, self.weights, self.updates = agent, settings, FlatWeights(agent), 0
        named = self.weights.named
        self.optimizer = make_optimizer(self.weights.trainable, settings, [p.shape for p in named.values()])
        self._rates = torch.cat([p.new_full((p.numel(),), relative_rate(agent, name)) for name, p in named.items()])

    def learning_rate(self, step: int) -> float:
        rate, half_rate_step = self._settings.learning_rate, self._settings.half_rate_step
        return self.annealing.at(step, self._last_step) * (
            rate / (1 + (step / half_rate_step if half_rate_step else 0))
        )

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "annealing": list(self.annealing), **self.optimizer.state_dict()}

    def resume(self, state: dict[str, Any], step: int, last_step: int | None) -> None:
        """`last_step` is where the saved run was annealing to. If that has moved, the rate goes on from where it is."""
        self.optimizer.load_state_dict(state)
        self.updates, self.annealing = state["updates"], Annealing(*state.get("annealing", ()))
        if last_step != self._last_step:
            self.annealing = Annealing(step, self.annealing.at(step, last_step))

    def apply(self, gradient: Tensor, step: int) -> float:
        """Returns the gradient's norm. Where that is not finite, nothing has changed."""
        norm = float(torch.linalg.vector_norm(gradient))
        if math.isfinite(norm):
            clipped = gradient * min(1.0, self._settings.max_gradient_norm / (norm + 1e-6))
            self.optimizer.step(clipped, self._rates * self.learning_rate(step))
            self.updates += 1
            self.agent.after_update(self.updates)
        return norm


def _named_tensors(agent: nn.Module) -> dict[str, Tensor]:
    return dict(agent.named_parameters()) | dict(agent.named_buffers())


def batch_statistics(agent: nn.Module) -> list[Tensor]:
    """Batch normalisation's, which change wherever the agent runs. A worker sends its own to the server."""
    return [buffer for name, buffer in agent.named_buffers() if name.endswith(_BATCH_STATISTICS)]


class WeightCopy:
    """The flat weights of an agent whose real ones are kept elsewhere. A change that it makes to them is an error."""

    def __init__(self, run: RunDir, agent: Agent, values: Tensor) -> None:
        self._run, self._agent, self._values = run, agent, values
        # The shipped agents are tested for this, and need not pay for the comparison.
        self._is_checked = not agent.settings.is_built_in
        self._received: Tensor | None = None

    def overwrite(self, newest: Tensor) -> None:
        if self._received is not None and not torch.equal(self._bits(self._values), self._received):
            self._report(self._changed(self._received))
        self._values.copy_(newest)
        if self._is_checked:
            self._received = self._bits(self._values).clone()

    @staticmethod
    def _bits(values: Tensor) -> Tensor:
        return values.view(torch.int32)  # since NaN differs from itself

    def _changed(self, received: Tensor) -> list[str]:
        differs, storage = self._bits(self._values) != received, self._values.untyped_storage().data_ptr()
        return [
            name
            for name, tensor in _named_tensors(self._agent).items()
            if tensor.untyped_storage().data_ptr() == storage
            and differs.narrow(0, tensor.storage_offset(), tensor.numel()).any()
        ]

    def _report(self, changed: list[str]) -> None:
        if lost := [name for name in changed if not name.endswith(_BATCH_STATISTICS)]:
            others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            message = (
                f"{self._agent.settings.name} changed '{lost[0]}'{others} in a copy of its weights that this loop "
                "overwrites at every update. Change weights in `after_update(updates)`, which runs where they are "
                "kept, or subclass rlaunch.api.StandaloneAgent and do the whole update in `update`"
            )
            self._run.end("failed", message)  # a restart would only fail again
            raise RunError(message)
