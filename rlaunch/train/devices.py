"""Where a process computes."""

import os

import torch

from rlaunch.common.errors import RunError
from rlaunch.config.schema import Profile
from rlaunch.runs.rundir import RunDir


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
