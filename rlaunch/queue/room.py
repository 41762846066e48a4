"""Whether the machine has room for a run, given what others hold."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import psutil

from rlaunch.launch import memory
from rlaunch.machine import gpus
from rlaunch.queue.needs import Claim, Needs, size_text
from rlaunch.runs.marks import RUN_MARK

# In a container the driver lists no processes, so memory and load must tell. A desktop stays below these.
BUSY_MIB = 1024
WORKING_MIB, WORKING_PERCENT = 128, 50


class Fit(NamedTuple):
    """What the run lacks, as phrases, and the GPUs that it would get now or is nearest to getting."""

    lacks: list[str]
    gpus: list[str]


def _private_bytes(claim: Claim) -> int:
    total = 0
    for pid in claim.pids:
        with suppress(psutil.Error):
            program = psutil.Process(pid)
            for process in (program, *program.children(recursive=True)):
                info = process.memory_info()
                total += info.rss - getattr(info, "shared", 0)
    return total


def _is_foreign(pid: int, run_ids: set[str | None]) -> bool:
    try:
        return psutil.Process(pid).environ().get(RUN_MARK, "") not in run_ids
    except psutil.NoSuchProcess:  # a container sees the host's pids, so this may well be our run
        return False
    except psutil.Error:
        return True


class Room:
    """The machine at one moment, with the claims of its live runs. The driver is asked only if GPUs matter."""

    def __init__(self, cores: int, live: Sequence[Claim]) -> None:
        self.cores, self.live = cores, list(live)

    @cached_property
    def available_memory(self) -> int:
        return memory.available_bytes()

    @cached_property
    def memory_in_use(self) -> dict[str, int]:
        return {claim.name: _private_bytes(claim) for claim in self.live}

    @cached_property
    def cards(self) -> list[gpus.Card] | None:
        return gpus.driver_report()

    def _card(self, entry: str) -> gpus.Card | None:
        """A mask names a GPU by its number, or by the beginning of its UUID."""
        return next((card for card in self.cards or [] if card.number == entry or card.uuid.startswith(entry)), None)

    def _holders(self, entry: str, claims: Sequence[Claim]) -> list[Claim]:
        def is_same(other: str) -> bool:
            if other == entry or (other.isdecimal() and entry.isdecimal()):
                return other == entry
            return (card := self._card(entry)) is not None and card == self._card(other)

        return [claim for claim in claims if any(map(is_same, claim.gpus))]

    def _closed_because(self, entry: str, needs: Needs) -> str | None:
        """Why the GPU is out of reach whatever our own runs do."""
        if not needs.any_free:
            return None
        if self.cards is None:
            return "is unknown, since nvidia-smi fails" if needs.auto else None
        if (card := self._card(entry)) is None:
            return "is not listed by nvidia-smi" if needs.auto and not entry.startswith("MIG-") else None
        if card.has_mig or card.compute_mode == "Prohibited":
            return "is split into MIG instances" if card.has_mig else "is closed to computing"
        ours = {claim.run_id for claim in self._holders(entry, self.live)}
        if foreign := [pid for pid in card.pids if not ours or _is_foreign(pid, ours)]:
            return f"is used by process {foreign[0]}"
        is_busy = card.used_mib > BUSY_MIB or (card.used_mib > WORKING_MIB and card.load_percent > WORKING_PERCENT)
        return f"has {card.used_mib:,} MiB in use" if is_busy and not ours else None

    def _is_full(self, entry: str, needs: Needs, holders: list[Claim]) -> bool:
        if sum(1 / holder.sharers for holder in holders) + 1 / needs.sharers > 1 + 1e-9:
            return True
        card = self._card(entry) if holders else None
        return card is not None and card.compute_mode.startswith("Exclusive")

    def fit_gpus(self, needs: Needs, claims: Sequence[Claim]) -> Fit:
        if not needs.gpus:
            return Fit([], [])
        holders = {entry: self._holders(entry, claims) for entry in needs.pool}
        closed = {entry: why for entry in needs.pool if (why := self._closed_because(entry, needs))}
        full = {
            entry: f"is for {', '.join(claim.name for claim in held)}"
            for entry, held in holders.items()
            if self._is_full(entry, needs, held)
        }

        def rank(entry: str) -> tuple[bool, bool, int]:
            # Runs that share fill one GPU before the next, which leaves whole ones for those that need them.
            return entry in closed, entry in full, len(holders[entry]) * (1 if entry in full else -1)

        chosen, taken = sorted(needs.pool, key=rank)[: needs.gpus], full | closed
        if not taken.keys() & set(chosen):
            return Fit([], chosen)
        reasons = "; ".join(f"GPU {entry} {taken[entry]}" for entry in needs.pool if entry in taken)
        return Fit([f"{needs.gpus} GPU{'s' * (needs.gpus > 1)} ({reasons})"], chosen)

    def free_cores(self, claims: Sequence[Claim], pinned: list[int] | None = None) -> int:
        free = self.cores - sum(min(claim.cores, len(claim.pinned or range(self.cores))) for claim in claims)
        if pinned:
            beside = (min(claim.cores, len(set(pinned).intersection(claim.pinned or []))) for claim in claims)
            free = min(free, len(pinned) - sum(beside))
        return max(free, 0)

    def free_memory(self, claims: Sequence[Claim]) -> int:
        """A run counts at its claim until it has outgrown it, since one that has just begun has taken little yet."""
        in_use = self.memory_in_use
        held = sum(max(claim.memory, in_use.get(claim.name, 0)) for claim in claims)
        return max(self.available_memory + sum(in_use.values()) - held, 0)

    def fit(self, needs: Needs, claims: Sequence[Claim]) -> Fit:
        """A run with more busy processes than there are cores needs them all, and its processes take turns."""
        lacks, cores = [], min(needs.cores, self.cores, len(needs.pinned or range(self.cores)))
        if cores > (free := self.free_cores(claims, needs.pinned)):
            lacks.append(f"{cores} core{'s' * (cores > 1)} ({free} free)")
        is_tight = needs.memory + sum(claim.memory for claim in claims) > self.available_memory
        if is_tight and needs.memory > (free := self.free_memory(claims)):
            lacks.append(f"{size_text(needs.memory)} of memory ({size_text(free)} free)")
        fit = self.fit_gpus(needs, claims)
        return Fit([*lacks, *fit.lacks], fit.gpus)
