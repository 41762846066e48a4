"""Process-wide settings that make a training loop faster on a CPU."""

import ctypes
import gc
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call this once everything long-lived has been built."""
    torch.set_flush_denormal(True)
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor's pages go back to the kernel, and the next rollout faults them in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
