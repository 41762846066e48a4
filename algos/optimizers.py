"""Adam and SOAP on a flat vector of weights.

Not torch.optim: importing it costs each process a second and a hundred megabytes, and it has no SOAP.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlaunch.algos.settings import OptimizerSettings

# SOAP's costs grow with the square and the cube of a side, so it leaves longer sides as they are.
MAX_ROTATED_SIDE = 320
WARM_UP_UPDATES = 30
COVARIANCE_EVERY, COVARIANCE_DECAY = 4, 0.97
EARLY_REFRESHES, REFRESH_EVERY = (1, 5, 10, 20), 40


class Adam:
    """Kingma and Ba 2015, arXiv 1412.6980. `age` is the number of gradients in its moments."""

    def __init__(self, weights: Tensor, settings: OptimizerSettings) -> None:
        self.weights, self.settings, self.age = weights, settings, 0
        self.mean, self.square = torch.zeros_like(weights), torch.zeros_like(weights)

    def _direction(self, gradient: Tensor) -> Tensor:
        beta1, beta2 = self.settings.beta1, self.settings.beta2
        self.mean.lerp_(gradient, 1 - beta1)
        self.square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        spread = (self.square / (1 - beta2**self.age)).sqrt_().add_(self.settings.epsilon)
        return self.mean / spread.mul_(1 - beta1**self.age)

    def step(self, gradient: Tensor, learning_rate: float | Tensor) -> None:
        """The rate is one number, or one for each weight."""
        self.age += 1
        self.weights.sub_(self._direction(gradient).mul_(learning_rate))

    def tensors(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "square": self.square}

    def state_dict(self) -> dict[str, Any]:
        return {"name": self.settings.name, "age": self.age, **self.tensors()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The moments start afresh after a change of optimizer, since SOAP's are rotated, or of the weights' number."""
        if state["name"] == self.settings.name and state["mean"].shape == self.mean.shape:
            self.age = state["age"]
            for name, tensor in self.tensors().items():
                tensor.copy_(state[name])


def _eigenvectors(matrix: Tensor) -> Tensor | None:
    """The solver may not converge in float32 on a matrix of low rank, above all on CUDA, so it gets a second try."""
    for precision, device in ((matrix.dtype, matrix.device), (torch.float64, torch.device("cpu"))):
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            if (vectors := torch.linalg.eigh(matrix.to(device, precision)).eigenvectors).isfinite().all():
                return vectors
    return None


class _Matrix:
    """One weight matrix within SOAP's working vector, with its gradient's covariance along each side."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._between = values, torch.empty_like(values)
        sides = [side for side in (0, 1) if 1 < values.shape[side] <= MAX_ROTATED_SIDE]
        self.bases = {side: torch.eye(values.shape[side], device=values.device) for side in sides}
        self.covariances = {side: torch.zeros_like(basis) for side, basis in self.bases.items()}

    def observe(self) -> None:
        for side, covariance in self.covariances.items():
            factor = self._values.T if side else self._values
            covariance.addmm_(factor, factor.T, beta=COVARIANCE_DECAY, alpha=1 - COVARIANCE_DECAY)

    def refresh(self) -> None:
        """Eigenvectors come sorted by eigenvalue, so Adam's second moments still roughly fit them."""
        for side, covariance in self.covariances.items():
            # The ridge keeps the solver away from denormal numbers, on which it can fail to converge.
            scaled = covariance / covariance.diagonal().max().clamp(min=1e-30)
            scaled.diagonal().add_(1e-6)
            if (basis := _eigenvectors(scaled)) is not None:  # the last basis still serves
                self.bases[side].copy_(basis)

    def rotation(self, back: bool) -> Iterator[Callable[[], object]]:
        """The calls that rotate the values in place. They are made once, since views cost more than small products."""
        source, target = self._values, self._between
        for side, basis in self.bases.items():
            turn = basis.T if back else basis
            yield partial(torch.mm, *((source, turn) if side else (turn.T, source)), out=target)
            source, target = target, source
        if source is not self._values:
            yield partial(self._values.copy_, source)


class Soap(Adam):
    """Adam in the eigenbasis of each weight matrix's gradient covariance (Vyas et al. 2024, arXiv 2409.11321).

    Adam's moments live in the rotated space. `shapes` are those of the tensors within `weights`, in order.
    """

    def __init__(self, weights: Tensor, settings: OptimizerSettings, shapes: Sequence[torch.Size]) -> None:
        super().__init__(weights, settings)
        self._work = torch.empty_like(weights)
        parts = zip(self._work.split([shape.numel() for shape in shapes]), shapes, strict=True)
        self._matrices = [_Matrix(part.view(shape[0], -1)) for part, shape in parts if len(shape) > 1]
        self._rotations = [
            [call for matrix in self._matrices for call in matrix.rotation(back)] for back in (False, True)
        ]

    def _rotated(self, flat: Tensor, back: bool = False) -> Tensor:
        """The result holds until the next call."""
        self._work.copy_(flat)
        for call in self._rotations[back]:
            call()
        return self._work

    def _direction(self, gradient: Tensor) -> Tensor:
        if self.age % COVARIANCE_EVERY == 0 or self.age < WARM_UP_UPDATES:
            self._work.copy_(gradient)
            for matrix in self._matrices:
                matrix.observe()
        if self.age % REFRESH_EVERY == 0 or self.age in EARLY_REFRESHES:
            mean = self._rotated(self.mean, back=True)
            for matrix in self._matrices:
                matrix.refresh()
            self.mean.copy_(self._rotated(mean))
        direction = super()._direction(self._rotated(gradient))
        return self._rotated(direction, back=True).mul_(min(1.0, self.age / WARM_UP_UPDATES))

    def tensors(self) -> dict[str, Tensor]:
        tensors = super().tensors()
        for index, matrix in enumerate(self._matrices):
            tensors |= {f"covariance.{index}.{side}": value for side, value in matrix.covariances.items()}
            tensors |= {f"basis.{index}.{side}": value for side, value in matrix.bases.items()}
        return tensors


def make_optimizer(weights: Tensor, settings: OptimizerSettings, shapes: Sequence[torch.Size]) -> Adam:
    return Soap(weights, settings, shapes) if settings.name == "soap" else Adam(weights, settings)
