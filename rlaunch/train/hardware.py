"""Where and how a process computes."""

import ctypes
import gc
import os
import platform

import torch
from torch import nn

from rlaunch.algos.agent import Agent
from rlaunch.algos.networks import encoders_of
from rlaunch.common.errors import RunError
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir

# On a CPU, an encoder with fewer values in its widest layer is too quick to gain from bfloat16.
MIN_BFLOAT16_WIDTH = 10_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(run: RunDir, profile: Profile) -> str:
    """`device: auto` takes only a GPU that the run was given, by `--gpus` or by the scheduler that gave it nodes."""
    was_given = profile.gpus is not None or bool(run.manifest().nodes)
    assigned = was_given and bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if profile.device == "cpu" or (profile.device == "auto" and not assigned):
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if profile.device == "cuda":
        raise RunError("The profile says `device: cuda`, but torch can use no GPU. `rlaunch doctor` says why.")
    print("torch cannot use the assigned GPU, so this process trains on the CPU.")
    return "cpu"


def set_mixed_precision(agent: nn.Module, is_on: bool) -> None:
    for encoder in encoders_of(agent):
        encoder.mixed_precision = is_on


def uses_bfloat16(precision: str, device: str, synchronous: Agent | None = None) -> bool:
    """Whether the encoders learn in bfloat16, which halves the speed of a CPU that has to emulate it.

    On a CPU, `auto` takes it only for a `synchronous` agent, whose minibatches of pictures are large enough to gain.
    """
    if precision != "auto":
        return precision == "bfloat16"
    if synchronous and not synchronous.spaces.is_image:
        return False
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_wide = synchronous is not None and any(e.widest >= MIN_BFLOAT16_WIDTH for e in encoders_of(synchronous))
    return is_wide and torch.cpu._is_avx512_bf16_supported()


def tune_process() -> None:
    """Makes a training loop faster on a CPU. Call it once everything long-lived has been built."""
    torch.set_flush_denormal(True)
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor's pages go back to the kernel, and the next rollout faults them in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
