"""Who may start: the queue's order, applied to the room that there is."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlaunch.queue.needs import Claim, Needs
from rlaunch.queue.room import Fit, Room
from rlaunch.queue.store import Entry


class Turn(NamedTuple):
    """`waits_for` is None if the entry's next run may start now, on `gpus`."""

    entry: Entry
    waits_for: str | None
    gpus: list[str]


def _claim(entry: Entry, needs: Needs, fit: Fit) -> Claim:
    return Claim(
        name=entry.name, cores=needs.cores, pinned=needs.pinned, memory=needs.memory, gpus=fit.gpus,
        sharers=needs.sharers, sweep=entry.name if entry.kind == "sweep" else None,
    )  # fmt: skip


def turns(entries: Sequence[Entry], room: Room) -> Iterator[Turn]:
    """Each entry in order, with what it waits for.

    An entry that has to wait keeps its share free, so later ones start only in what is left over and cannot starve
    it. It keeps nothing while other people's processes are what holds it up, or our machine would stand idle.
    """
    claims = list(room.live)
    overriding = {entry.name for entry in entries if entry.parallel}
    ahead: str | None = None
    must_yield_to: str | None = None
    for entry in entries:
        if (needs := entry.needs) is None:
            yield Turn(entry, "the queue to take it up" if entry.left else "its running runs to end", [])
            continue
        if entry.parallel and entry.running >= entry.parallel:
            yield Turn(entry, f"one of its {entry.running} running runs to end", [])
            continue
        if entry.on_cluster:
            yield Turn(entry, None, [])
            continue
        if entry.parallel:  # it overrides the cores and the memory, and shares GPUs unless it asked for free ones
            fit = room.fit_gpus(needs, claims)
            fit = fit if needs.auto else Fit([], fit.gpus)
            if must_yield_to:
                yield Turn(entry, f"{must_yield_to} to start", [])
                continue
        else:
            fit = room.fit(needs, claims)
        waits_for = " and ".join(fit.lacks) or None
        if waits_for and ahead and not room.fit(needs, room.live).lacks:
            waits_for = f"{ahead} to start"
        yield Turn(entry, waits_for, fit.gpus)
        if fit.lacks and room.fit(needs, []).lacks:
            continue
        if fit.lacks and not entry.parallel and not must_yield_to:
            others = [claim for claim in claims if claim.sweep not in overriding]
            must_yield_to = None if room.fit(needs, others).lacks else entry.name
        if room.free_cores(claims):  # once none is left, further claims would change nothing
            claims.append(_claim(entry, needs, fit))
            ahead = entry.name
