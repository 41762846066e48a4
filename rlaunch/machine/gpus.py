"""GPUs as the driver lists them, and as the caller's mask narrows them."""

import re
import subprocess
from collections.abc import Mapping
from itertools import takewhile

from rlaunch.common.errors import UserError
from rlaunch.machine.cores import split_list

MASK = "CUDA_VISIBLE_DEVICES"


def driver_gpus(fields: str = "name") -> list[str] | None:
    """A line for each GPU in the driver's order, or None where nvidia-smi is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip().splitlines()


def gpu_usage() -> list[str]:
    lines = driver_gpus("utilization.gpu,memory.used") or []
    return [f"gpu{index} {line.replace(' ', '').replace(',', ' ')}" for index, line in enumerate(lines)]


def masked_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """The indices or UUIDs in the mask, or None if it is unset. CUDA stops reading at an invalid one."""
    if MASK not in environ:
        return None
    return list(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, split_list(environ[MASK])))


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    masked = masked_gpus(environ)
    return [str(index) for index in range(len(driver_gpus() or []))] if masked is None else masked


def select_gpus(value: str | tuple[str, ...], environ: Mapping[str, str]) -> list[str]:
    """Mask entries for `--gpus`, whose numbers count within the caller's visible set."""
    visible = visible_gpus(environ)
    chosen = []
    for item in split_list(value):
        if not re.fullmatch(r"\d{1,4}|(GPU|MIG)-.+", item):
            raise UserError(f"--gpus: '{item}' is not a GPU's number or UUID. Write it like 0,1.")
        if item.isdecimal() and int(item) < len(visible):
            chosen.append(visible[int(item)])
        elif (item in visible and not item.isdecimal()) or (MASK not in environ and not (visible and item.isdecimal())):
            chosen.append(item)  # with no mask and no nvidia-smi, there is nothing to check against
        else:
            source = f"{MASK}='{environ[MASK]}'" if MASK in environ else "nvidia-smi"
            fix = f"Choose from 0 to {len(visible) - 1}" if visible else f"Leave out --gpus, or unset {MASK}"
            raise UserError(
                f"--gpus: there is no GPU {item}. Numbers count within the {len(visible)} that {source} shows. {fix}."
            )
    return list(dict.fromkeys(chosen))
