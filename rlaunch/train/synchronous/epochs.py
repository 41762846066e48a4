"""The passes over one batch, with the same result however the environments are divided among workers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import SynchronousAgent
from rlaunch.train.synchronous.group import Group
from rlaunch.train.updater import Updater

# On a CPU, a minibatch goes through the network in parts, so that no layer's output outgrows the cache.
PART_VALUES = 2**22


def minibatches(length: int, columns: range, count: int, seed: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Times and columns. Each environment gives every minibatch the same number of steps, in an order of its own."""
    orders = np.stack([np.random.default_rng([*seed, column]).permutation(length) for column in columns], 1)
    for times in torch.from_numpy(orders).tensor_split(count):
        yield times.flatten(), torch.arange(len(columns)).repeat(len(times))


def run_epochs(
    updater: Updater, batch: object, shape: Sequence[int], group: Group, step: int, tick: Callable[[], object]
) -> Iterator[tuple[float, dict[str, float]]]:
    """Yields the norm of each minibatch's gradient and its scalars, once it is applied. `shape` is `[T, B]`."""
    agent, gradient = updater.agent, updater.weights.gradient
    assert isinstance(agent, SynchronousAgent)
    length, width = shape
    columns = range(group.rank * width, (group.rank + 1) * width)
    part_size = 2**30 if gradient.is_cuda else max(PART_VALUES // agent.widest_layer, 16)
    for epoch in range(agent.epochs):
        for number, (times, envs) in enumerate(minibatches(length, columns, agent.minibatches, [step, epoch])):
            scalars: dict[str, float] = defaultdict(float)
            gradient.zero_()
            fitted = agent.before_minibatch(batch, times, envs, group.total)
            for part in zip(times.split(part_size), envs.split(part_size), strict=True):
                share = len(part[0]) / len(times)
                loss, terms = agent.sample_loss(fitted, *part)
                (loss * (share / group.size)).backward()
                for name, term in terms.items():
                    scalars[name] += share * term.item()
                tick()
            if epoch == number == 0 and "ratio_error" in scalars:
                scalars["first_ratio_error"] = scalars["ratio_error"]
            yield updater.apply(group.total(gradient), step), scalars
