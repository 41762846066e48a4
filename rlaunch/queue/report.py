"""The queue as `rlaunch queue` shows it."""

from msgspec import Struct

from rlaunch.queue import census
from rlaunch.queue.needs import Needs, total_memory
from rlaunch.queue.order import turns
from rlaunch.queue.store import Entry, QueueDir, this_machine
from rlaunch.queue.submit import current_room
from rlaunch.queue.sweep import SweepDir
from rlaunch.runs import home


class Waiting(Struct):
    """For a sweep, the figures are those of its next run."""

    name: str
    kind: str
    since: float
    runs_left: int
    cores: int
    memory: int
    gpus: float
    waits_for: str | None


class Holding(Struct):
    name: str
    cores: int
    memory: int
    gpus: list[str]


class QueueStatus(Struct):
    host: str
    running: bool
    cores: int
    free_cores: int
    memory: int
    free_memory: int
    live: list[Holding]
    waiting: list[Waiting]


def _is_current(entry: Entry) -> bool:
    """The runner drops the others in its next round."""
    if entry.kind == "sweep":
        return SweepDir(entry.name).is_running()
    return (run := home.listed_run(entry.name)) is not None and census.is_waiting(run)


def read_queue_status() -> QueueStatus:
    queue = QueueDir()
    room, waiting = current_room(queue), []
    for entry, waits_for, _ in turns([*filter(_is_current, queue.entries()), *census.strays(queue)], room):
        needs = entry.needs or Needs(cores=0)
        share = needs.gpus / needs.sharers
        waiting.append(
            Waiting(entry.name, entry.kind, entry.since, entry.left, needs.cores, needs.memory, share, waits_for)
        )
    return QueueStatus(
        this_machine(), queue.is_running(), room.cores, room.free_cores(room.live), total_memory(),
        room.free_memory(room.live), [Holding(c.name, c.cores, c.memory, c.gpus) for c in room.live], waiting,
    )  # fmt: skip
