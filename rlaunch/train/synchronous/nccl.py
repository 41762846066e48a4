"""NCCL as a carrier of gradients, set up to fail as Gloo does: with an exception, in the thread that waits."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# By default a watchdog thread ends the whole process at an error, before the leader can save. With a blocking wait
# torch starts no watchdog, and `Work.wait` aborts the communicator and raises. Versions that start one all the same
# are told to leave the process alone.
ERROR_HANDLING = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


def connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """NCCL takes its timeout from the group, and ignores the one that comes with each operation."""
    os.environ.update(ERROR_HANDLING)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def probe() -> torch.Tensor:
    """NCCL connects at its first operation, so only an operation shows whether it can work."""
    return torch.ones(1, device="cuda")
