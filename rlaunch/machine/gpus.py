"""GPUs as the driver lists them, and as the caller's mask narrows them."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from rlaunch.common.errors import UserError
from rlaunch.machine.cores import split_list

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
WSL_PROGRAM = "/usr/lib/wsl/lib/nvidia-smi"  # which ssh and cron leave off PATH
BUSY_MIB, WORKING_MIB, WORKING_PERCENT = 1024, 128, 50
_WARNING = re.compile(r": |^(WARNING|Unable|Failed|No devices)\b", re.IGNORECASE)
_COMPUTES = re.compile(r"python|^pt_|^ray::|julia|java|matlab|train|ollama|vllm|isaac", re.IGNORECASE)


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
    pids: list[int]  # of what computes on it, without a desktop's programs
    desktop_mib: int = 0  # how much memory a desktop may take, where it has one

    @property
    def is_busy(self) -> bool:
        """In a container the driver lists no processes, so memory and load must tell."""
        is_working = self.used_mib > WORKING_MIB and self.load_percent > WORKING_PERCENT
        return is_working or self.used_mib > max(BUSY_MIB, self.desktop_mib)


def _query(kind: str, fields: str, layout: str = "csv,noheader,nounits") -> list[list[str]] | None:
    """The rows of nvidia-smi's answer, or None where it is missing or fails."""
    program = shutil.which("nvidia-smi") or WSL_PROGRAM
    try:
        answer = subprocess.run(
            [program, f"--query-{kind}={fields}", f"--format={layout}"],
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=20, check=True,
        )  # fmt: skip
    except (OSError, subprocess.SubprocessError):
        return None
    return [[cell.strip() for cell in line.split(",")] for line in answer.stdout.splitlines() if line.strip()]


def _gpu_rows(fields: str, layout: str = "csv,noheader,nounits") -> list[list[str]] | None:
    """Warnings come among the rows, such as `WARNING: infoROM is corrupted at gpu 0000:3B:00.0`."""
    if (rows := _query("gpu", fields, layout)) is None:
        return None
    return [row for row in rows if len(row) == fields.count(",") + 1 and not _WARNING.search(row[0])]


def driver_gpus(fields: str = "name") -> list[str] | None:
    """A line for each GPU in the driver's order, or None where nvidia-smi is missing or fails."""
    rows = _gpu_rows(fields, "csv,noheader")
    return None if rows is None else [", ".join(row) for row in rows]


def _figure(text: str) -> int:
    """In place of a figure there may be `[N/A]`, `[Not Supported]` or `[Insufficient Permissions]`."""
    return int(text) if text.isdecimal() else 0


def _is_of_desktop(used_mib: str = "", program: str = "", *_: str) -> bool:
    """Compositors, browsers and remote desktops keep a small compute context, which nvidia-smi lists like any job."""
    is_named = bool(program) and not program.startswith("[")
    return is_named and _figure(used_mib) <= BUSY_MIB and not _COMPUTES.search(os.path.basename(program.split()[0]))


def driver_report() -> list[Card] | None:
    """Each GPU and what uses it, or None where nvidia-smi is missing or fails."""
    if (rows := _gpu_rows("index,uuid,memory.used,utilization.gpu,compute_mode,mig.mode.current")) is None:
        return None
    programs = [row for row in _query("compute-apps", "gpu_uuid,pid,used_memory,process_name") or [] if row[1:]]
    displays = {uuid: (total, shown) for uuid, total, shown in _gpu_rows("uuid,memory.total,display_active") or []}
    cards = []
    for number, uuid, used, load, mode, mig in rows:
        own = [row for row in programs if row[0] == uuid]
        pids = [_figure(row[1]) for row in own if not _is_of_desktop(*row[2:])]
        total, shown = displays.get(uuid, ("", ""))
        desktop_mib = _figure(total) // 4 if shown == "Enabled" or len(pids) < len(own) else 0
        cards.append(Card(number, uuid, _figure(used), _figure(load), mode, mig == "Enabled", pids, desktop_mib))
    return cards


def gpu_usage() -> list[str]:
    lines = driver_gpus("utilization.gpu,memory.used") or []
    return [f"gpu{index} {line.replace(' ', '').replace(',', ' ')}" for index, line in enumerate(lines)]


def masked_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """The indices or UUIDs in the mask, or None if it is unset. CUDA stops reading at an invalid one."""
    if MASK not in environ:
        return None
    return list(takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, split_list(environ[MASK])))


def known_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """The mask's entries, or else the driver's numbers. None if neither says, and CUDA may still find some."""
    if (masked := masked_gpus(environ)) is not None:
        return masked
    cards = driver_gpus()
    return None if cards is None else [str(index) for index in range(len(cards))]


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    return known_gpus(environ) or []


def with_mask(environ: Mapping[str, str], devices: Sequence[str] | None) -> dict[str, str]:
    """`environ` for a process that was dealt `devices`. With None it keeps the mask that it has, if any.

    CUDA counts from the fastest model unless told otherwise, and a number must mean the card that nvidia-smi shows.
    """
    result = dict(environ)
    if devices is not None:
        result[MASK] = ",".join(devices)
    if masked_gpus(result) and (ORDER not in result or MASK not in environ):
        result[ORDER] = "PCI_BUS_ID"
    return result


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
