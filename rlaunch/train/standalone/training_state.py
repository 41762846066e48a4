"""The optimizers and schedulers of an agent that owns its update, for its checkpoints."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlaunch.train.checkpoint import portable


def _stateful(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(part, dict | list | tuple):  # deeper down lies data, such as a replay buffer's steps
                yield from _stateful(part, f"{name}.{key}")


def _groups(part: Any) -> list[dict[str, Any]]:
    return part.param_groups if isinstance(part, torch.optim.Optimizer) else []


def _settings(part: Any) -> list[dict[str, Any]]:
    """An optimizer's learning rates and the like, for each group of parameters."""
    return [
        portable({key: value for key, value in group.items() if key != "params" and not isinstance(value, Tensor)})
        for group in _groups(part)
    ]


class TrainingState:
    """Finds them among the attributes of the agent and of its modules. Make it once `begin_training` has run."""

    def __init__(self, agent: nn.Module) -> None:
        self._agent = agent
        self._first_settings = {name: _settings(part) for name, part in self._parts().items()}

    def _parts(self) -> dict[str, Any]:
        """They are looked up each time, since an agent may replace an optimizer as it trains."""
        modules = dict(self._agent.named_modules())
        attributes = (
            (f"{prefix}.{name}".lstrip("."), value)
            for prefix, module in modules.items()
            for name, value in vars(module).items()
        )
        in_weights = {id(module) for module in modules.values()}
        found = (pair for name, value in attributes for pair in _stateful(value, name))
        return {name: part for name, part in found if id(part) not in in_weights}

    def _loose_tensors(self, part: Any) -> list[Tensor]:
        """What an optimizer trains beside the agent's weights, such as a temperature that is a plain tensor."""
        weights = set(map(id, self._agent.parameters()))
        return [tensor for group in _groups(part) for tensor in group["params"] if id(tensor) not in weights]

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "state": part.state_dict(),
                "tensors": self._loose_tensors(part),
                "first_settings": self._first_settings.get(name, []),
            }
            for name, part in self._parts().items()
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        parts = self._parts()
        for name in sorted(saved.keys() - parts.keys()):
            print(f"The saved state of '{name}' is not restored, since `begin_training` does not make it.")
        for name, part in parts.items():
            if name in saved:
                self._restore(name, part, saved[name])
            else:
                print(f"The checkpoint has no state for '{name}', which starts afresh.")

    def _restore(self, name: str, part: Any, saved: dict[str, Any]) -> None:
        part.load_state_dict(saved["state"])
        for tensor, value in zip(self._loose_tensors(part), saved["tensors"], strict=True):
            tensor.detach().copy_(value)
        # torch restores the learning rate too. That suits a schedule, but would undo `resume --set`.
        for group, now, before in zip(_groups(part), self._first_settings[name], saved["first_settings"], strict=False):
            group.update({key: value for key, value in now.items() if before.get(key) != value})
