"""bfloat16 in the encoders: twice as fast on some processors and half as fast on others, so a trial decides."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from rlaunch.algos.agent import Agent
from rlaunch.algos.networks import Encoder

TRIAL_BATCH, TRIAL_ROUNDS = 32, 4
# A close result could differ from one start to the next, and the same seed would then give another run.
CLEAR_GAIN = 1.2


def _encoders(agent: nn.Module) -> list[Encoder]:
    return [module for module in agent.modules() if isinstance(module, Encoder)]


@contextmanager
def mixed_precision(agent: nn.Module, is_on: bool) -> Iterator[None]:
    for encoder in _encoders(agent):
        encoder.mixed_precision = is_on
    try:
        yield
    finally:
        for encoder in _encoders(agent):
            encoder.mixed_precision = False


def _seconds_to_learn(encoder: Encoder, pictures: torch.Tensor, is_mixed: bool) -> float:
    began = time.perf_counter()
    with mixed_precision(encoder, is_mixed):
        gradients = torch.autograd.grad(encoder.encode(pictures).sum(), list(encoder.parameters()))
    gradients[0].sum().item()  # waits for a GPU
    return time.perf_counter() - began


def bfloat16_is_faster(agent: Agent) -> bool:
    """Only pictures take long enough to encode. The best of a few turns leaves out set-up and other processes."""
    encoder = next(iter(_encoders(agent)), None)
    weights = list(encoder.parameters()) if encoder else []
    if not (encoder and agent.spaces.is_image and weights and all(weight.requires_grad for weight in weights)):
        return False
    pictures = weights[0].new_ones(TRIAL_BATCH, *agent.spaces.shape)
    turns = [[_seconds_to_learn(encoder, pictures, mixed) for mixed in (False, True)] for _ in range(TRIAL_ROUNDS)]
    exact, mixed = map(min, zip(*turns, strict=True))
    is_faster = exact > CLEAR_GAIN * mixed
    chosen = "bfloat16" if is_faster else "float32"
    print(f"The encoder learns in {chosen}: bfloat16 has {exact / mixed:.1f} times the speed of float32 here.")
    return is_faster
