"""`agent.trace`: an acting step, or a small minibatch's gradient, is recorded once and replayed, with no compiler.

With a few small observations, most of a step goes on Python, on making views and on allocating results. A recording
keeps every intermediate tensor, much as a CUDA graph does. The views of those tensors and of the weights then stay
valid, so a replay calls only the operations that compute, each writing over its earlier result.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from rlaunch.algos.agent import Agent
from rlaunch.algos.networks import encoders_of

Call = Callable[[], object]
Step = Callable[..., Sequence[Tensor]]

# Central inference meets several batch sizes, and each recording holds its own intermediate tensors.
MAX_RECORDINGS = 16
# Above this many values in a layer, the arithmetic outweighs the overhead that recording a gradient saves.
MAX_TRACED_WIDTH = 1024
# A call of NumPy's costs a quarter of torch's, which is all that counts for so few values.
MAX_NUMPY_VALUES = 4096
_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative}
_READS_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_CONSTANTS = {"new_zeros", "ones_like", "scalar_tensor", "zeros", "zeros_like"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(tree)}


def _depends_on_values(operation: Any, args: Sequence[Any]) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return not _DEPENDS_ON_VALUES.isdisjoint(operation.tags)


def _copying(target: Tensor, source: Tensor) -> Call:
    """torch is slow to copy many short runs, such as a convolution's patches. NumPy can take each run as one item."""
    same_kind = target.is_cpu and source.is_cpu and target.dtype == source.dtype == torch.float32
    if same_kind and source.numel() and target.is_contiguous():
        for axis in range(1, source.ndim):
            if source[(0,) * axis].is_contiguous():
                new, old = (tensor.view(*tensor.shape[:axis], -1).numpy() for tensor in (target, source))
                run = f"V{new.shape[-1] * new.itemsize}"
                return partial(np.copyto, new.view(run), old.view(run))
    return partial(target.copy_, source)


def _in_numpy(result: Any, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    ufunc = _UFUNCS.get(operation.overloadpacket.__name__.removesuffix("_"))
    if ufunc is None or kwargs or len(args) != ufunc.nin or result.numel() > MAX_NUMPY_VALUES:
        return None
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in _tensors((result, args))):
        return None
    arrays = (arg.numpy() if isinstance(arg, Tensor) else np.array(arg, np.float32) for arg in args)
    return partial(ufunc, *arrays, result.numpy())


def _out_variant(result: Tensor, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """The operations of a backward pass have no function of torch's, but most have an operator with an output."""
    if variant := getattr(operation.overloadpacket, "grad_input", None):
        with suppress(TypeError, RuntimeError):
            if torch.equal(variant(*args, **kwargs, grad_input=torch.empty_like(result)), result):
                return partial(variant._op, *args, **kwargs, grad_input=result)
    return None


def _writing_into(result: Any, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """The quickest call that repeats an operation and leaves the outcome in its first `result`."""
    name = operation.overloadpacket.__name__
    if name in ("clone", "_to_copy"):
        return _copying(result, args[0])
    if name == "constant_pad_nd" and min(args[1]) >= 0:
        inside, value = result, args[2] if len(args) > 2 else 0
        for back, before in enumerate(args[1][::2], 1):
            inside = inside.narrow(-back, before, args[0].shape[-back])
        return lambda: (result.fill_(value), inside.copy_(args[0]))
    if name in _CONSTANTS:  # it is set again, since a later operation may change it in place
        return partial(result.copy_, result.clone())
    if name == "relu":
        return partial(torch.clamp_min, args[0], 0, out=result)
    if isinstance(result, Tensor) and torch.Tag.nondeterministic_seeded not in operation.tags:
        # torch's own functions parse their arguments in half the time that an operator takes.
        for function in (getattr(torch, name, None), getattr(torch._C._nn, name, None)):
            with suppress(TypeError, RuntimeError):
                if function and torch.equal(function(*args, **kwargs, out=torch.empty_like(result)), result):
                    return partial(function, *args, **kwargs, out=result)
        if call := _out_variant(result, operation, args, kwargs):
            return call
    results = _tensors(result)

    def compute_and_copy() -> None:
        fresh = operation(*args, **kwargs)
        for old, new in zip(results, [fresh] if isinstance(fresh, Tensor) else _tensors(fresh), strict=True):
            old.copy_(new)

    return compute_and_copy


class _Operations(TorchDispatchMode):
    """Collects a call for each operation that computes."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self.calls, self._obstacles = list[Call](), obstacles

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler to switch it off, which takes as long as importing torch itself."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Aliases, since a later operation such as `squeeze_` may reshape the tensors themselves.
        kept, args, kwargs = tree_map_only(Tensor, Tensor.detach, (result, args, kwargs or {}))
        if _depends_on_values(func, args):
            self._obstacles.append(func.overloadpacket.__name__)
        elif func is torch.ops.aten.lift_fresh.default:  # `torch.tensor(...)`, which may then be changed in place
            self.calls.append(partial(kept.copy_, kept.clone()))
        elif torch.Tag.inplace_view in func.tags:
            pass
        elif call := _in_numpy(kept, func, args, kwargs):
            self.calls.append(call)
        elif func._schema.is_mutable:
            is_pointwise = torch.Tag.pointwise in func.tags and "out" not in kwargs
            method = getattr(Tensor, func.overloadpacket.__name__, func) if is_pointwise else func
            self.calls.append(partial(method, *args, **kwargs))
        elif not _storages(kept) <= _storages((args, kwargs)):  # or else it is a view
            self.calls.append(_writing_into(kept, func, args, kwargs))
        return result


class _ValueReads(TorchFunctionMode):
    """Notices values that leave torch, since what Python does with them cannot be replayed."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS_VALUES:
            self._obstacles.append(name)
        return func(*args, **(kwargs or {}))


class _Recording:
    def __init__(self, step: Step, inputs: Sequence[Tensor], with_gradients: bool = False) -> None:
        self.obstacles: list[str] = []
        # Outside inference mode, torch breaks layers such as an LSTM cell down into their views and products.
        with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
            self._inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            with _ValueReads(self.obstacles), _Operations(self.obstacles) as operations:
                self.results = step(*self._inputs)
        self._calls = operations.calls

    @np.errstate(all="ignore")  # torch does not warn of NaN either
    def replay(self, inputs: Sequence[Tensor]) -> None:
        for kept, new in zip(self._inputs, inputs, strict=True):
            kept.copy_(new)
        for call in self._calls:
            call()

    def outputs(self) -> list[Tensor]:
        return [output.clone() for output in self.results]


class TracedStep:
    """Gives what `step(*tensors)` gives with the present weights of `module`. Call it with gradients off.

    The step's own Python runs only when it is recorded, which happens once for each size of batch.
    """

    def __init__(self, step: Step, module: nn.Module) -> None:
        self._step, self._weights = step, [*module.parameters(), *module.buffers()]
        self._addresses: list[int] = []
        self._recordings: dict[int, _Recording] = {}
        self._can_record = True

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if (addresses := list(map(Tensor.data_ptr, self._weights))) != self._addresses:
            self._addresses, self._recordings = addresses, {}  # the weights were moved, as `FlatWeights` does
        batch = inputs[0].shape[0]
        if recording := self._recordings.get(batch):
            recording.replay(inputs)
            return recording.outputs()
        if not self._can_record or len(self._recordings) >= MAX_RECORDINGS:
            return self._step(*inputs)
        recording = _Recording(self._step, inputs)
        if recording.obstacles:
            self._can_record = False
            print(f"agent.trace is ignored, since `act` depends on a tensor's values ({recording.obstacles[0]}).")
        else:
            self._recordings[batch] = recording
        return recording.outputs()


def traces_gradient(agent: Agent) -> bool:
    is_small = all(e.widest <= MAX_TRACED_WIDTH for e in encoders_of(agent)) and next(agent.parameters()).is_cpu
    return is_small and agent.settings.trace and agent.settings.is_built_in


class TracedBackward:
    """Stands for `backward(batch, *indexes)`, which adds to the weights' gradients and gives scalars.

    `batch` is a tree of tensors and constants. A recording reads its own copy, which is renewed for another batch.
    """

    def __init__(self, backward: Callable[..., dict[str, Tensor]]) -> None:
        self._backward = backward
        self._latest: Any = None
        self._layout: object = None
        self._copies: dict[object, tuple[Any, list[Tensor]]] = {}
        self._recordings: dict[object, tuple[_Recording, list[str]]] = {}

    def _renew(self, batch: Any) -> None:
        leaves, structure = tree_flatten(batch)
        self._latest, self._layout = batch, (structure.num_nodes, *(getattr(leaf, "shape", leaf) for leaf in leaves))
        if self._layout in self._copies:
            torch._foreach_copy_(self._copies[self._layout][1], [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        elif len(self._copies) < MAX_RECORDINGS:
            copy = tree_map_only(Tensor, Tensor.clone, batch)
            self._copies[self._layout] = copy, _tensors(copy)

    def __call__(self, batch: Any, *indexes: Tensor) -> dict[str, Tensor]:
        """The scalars hold until the next call."""
        if batch is not self._latest:
            self._renew(batch)
        key = (self._layout, *(index.shape for index in indexes))
        recording, names = self._recordings.get(key, (None, []))
        if self._layout not in self._copies or (recording and recording.obstacles):
            return self._backward(batch, *indexes)
        if recording:
            with torch.inference_mode():
                recording.replay(indexes)
        else:

            def step(*kept: Tensor) -> list[Tensor]:
                scalars = self._backward(self._copies[self._layout][0], *kept)
                names.extend(scalars)
                return [scalar.detach() for scalar in scalars.values()]

            recording = _Recording(step, indexes, with_gradients=True)
            self._recordings[key] = recording, names
        return dict(zip(names, recording.results, strict=True))
