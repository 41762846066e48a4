"""Replacing a process's copy of the weights, without silently losing a change that the agent made to it."""

import torch
from torch import Tensor, nn

from rlaunch.algos.agent import Agent
from rlaunch.algos.algorithms import ALGORITHMS
from rlaunch.common.errors import RunError
from rlaunch.runs.rundir import RunDir

_BATCH_STATISTICS = ("running_mean", "running_var")


def _named_tensors(agent: nn.Module) -> dict[str, Tensor]:
    return dict(agent.named_parameters()) | dict(agent.named_buffers())


class WeightCopy:
    """`values` are the flat weights of an `agent` whose real weights are kept elsewhere."""

    def __init__(self, run: RunDir, agent: Agent, values: Tensor) -> None:
        self._run, self._agent, self._values = run, agent, values
        # The shipped agents are tested for this, and need not pay for the comparison.
        self._is_checked = agent.settings.name not in ALGORITHMS
        self._received: Tensor | None = None
        self._has_warned = False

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
        if changed and not self._has_warned:
            self._has_warned = True
            print(
                f"Batch normalisation's '{changed[0]}' is overwritten at every update, so `eval` will lack these "
                "statistics. Use LayerNorm or GroupNorm, or subclass rlaunch.api.StandaloneAgent."
            )
