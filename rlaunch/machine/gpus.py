"""GPUs as the driver lists them, and as the caller's mask narrows them."""

import re
import subprocess
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from rlaunch.common.errors import UserError
from rlaunch.machine.cores import split_list

MASK = "CUDA_VISIBLE_DEVICES"


class Auto(NamedTuple):
    """`--gpus auto[:N]`, or `auto:1/N` for a GPU that N runs share. With no number, the profile decides."""

    number: int | None = None
    sharers: int = 1


class Card(NamedTuple):
    """One GPU in the driver's report. A figure that the driver does not give is 0."""

    number: str
    uuid: str
    used_mib: int
    load_percent: int
    compute_mode: str
    has_mig: bool
    pids: list[int]


def _ask_driver(query: str, layout: str = "csv,noheader") -> list[str] | None:
    try:
        command = ["nvidia-smi", query, f"--format={layout}"]
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return answer.stdout.strip().splitlines()


def driver_gpus(fields: str = "name") -> list[str] | None:
    """A line for each GPU in the driver's order, or None where nvidia-smi is missing or fails."""
    return _ask_driver(f"--query-gpu={fields}")


def _rows(kind: str, *fields: str) -> list[list[str]] | None:
    """Lines with another number of fields are warnings, which nvidia-smi prints among the rest."""
    lines = _ask_driver(f"--query-{kind}={','.join(fields)}", "csv,noheader,nounits")
    rows = ([cell.strip() for cell in line.split(",")] for line in lines or [])
    return None if lines is None else [row for row in rows if len(row) == len(fields)]


def _figure(text: str) -> int:
    """In place of a figure there may be `[N/A]`, `[Not Supported]` or `[Insufficient Permissions]`."""
    return int(text) if text.isdecimal() else 0


def driver_report() -> list[Card] | None:
    """Each GPU and what uses it, or None where nvidia-smi is missing or fails."""
    cards = _rows("gpu", "index", "uuid", "memory.used", "utilization.gpu", "compute_mode", "mig.mode.current")
    if cards is None:
        return None
    processes = _rows("compute-apps", "gpu_uuid", "pid") or []
    return [
        Card(
            number, uuid, _figure(used), _figure(load), mode, mig == "Enabled",
            [_figure(pid) for owner, pid in processes if owner == uuid],
        )
        for number, uuid, used, load, mode, mig in cards
    ]  # fmt: skip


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


def parse_auto(value: str | tuple[str, ...] | None) -> Auto | None:
    """None for a value that names its GPUs."""
    text = ",".join(split_list(value or "")).casefold().replace(" ", "")
    if not text.startswith("auto"):
        return None
    if not (match := re.fullmatch(r"auto(?::([1-9]\d{0,3})|:1/([1-9]\d{0,3}))?", text)):
        raise UserError(
            f"--gpus: '{text[:40]}' is not understood. Write auto, auto:2 for two GPUs, "
            "or auto:1/4 for one GPU that four runs share."
        )
    return Auto(1, int(match[2])) if match[2] else Auto(int(match[1]) if match[1] else None)


def select_gpus(value: str | tuple[str, ...], environ: Mapping[str, str]) -> list[str]:
    """Mask entries for `--gpus`, whose numbers count within the caller's visible set.

    A launch settles `auto` first. For a plan that is only shown or held, it stands for the first GPUs.
    """
    visible = visible_gpus(environ)
    if auto := parse_auto(value):
        return visible[: auto.number or 1]
    chosen = []
    for item in split_list(value):
        if not re.fullmatch(r"\d{1,4}|(GPU|MIG)-.+", item):
            raise UserError(f"--gpus: '{item}' is not a GPU's number or UUID. Write it like 0,1, or auto.")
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
