"""The kinds of action, and the way from what an agent chooses to what an environment takes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

ActionKind = Literal["discrete", "box", "multi_discrete", "multi_binary"]


@dataclass(frozen=True)
class ActionSpace:
    """An environment's own actions. The bounds are flat and inclusive, and a box's may be infinite."""

    kind: ActionKind
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...] = ()
    dtype: str = "int64"

    @classmethod
    def discrete(cls, count: int, start: int = 0) -> "ActionSpace":
        return cls("discrete", (start,), (start + count - 1,))

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each component has. A box has none to count."""
        if self.kind == "box":
            return ()
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @property
    def outputs(self) -> int:
        """How many logits or means an agent gives."""
        return len(self.low) if self.kind in ("box", "multi_binary") else sum(self.choices)

    @cached_property
    def mapping(self) -> tuple[Any, Any, Any, Any]:
        """The scale and the offset that take an agent's action to the environment's, and the bounds to clip to."""
        low, high = np.array(self.low, float), np.array(self.high, float)
        if self.kind != "box":
            return np.ones_like(low), low, low, high
        # Many environments write "no bound" as the largest float.
        bounded = np.maximum(abs(low), abs(high)) < 1e30
        bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return (top - bottom) / 2, (top + bottom) / 2, low, high

    def native(self, actions: Any) -> Any:
        """A batch of an agent's actions as the environment's `step` takes each of them."""
        if self.kind == "discrete":
            start = int(self.low[0])
            return [int(action) + start for action in actions]
        scale, offset, low, high = self.mapping
        values = np.minimum(np.maximum(np.asarray(actions).reshape(-1, len(low)) * scale + offset, low), high)
        if not self.dtype.startswith("float"):
            values = values.round()
        return values.astype(self.dtype).reshape(-1, *self.shape)
