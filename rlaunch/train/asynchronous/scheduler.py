"""Which workers may play a rollout now.

With more rollouts in flight than cores, each takes longer and its gradient is staler, for no gain in
speed. So surplus workers queue, and they get fresh weights when their turn comes.
"""

from collections.abc import Iterator

MIN_TURN_SECONDS = 1.0


class RolloutScheduler:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queue: dict[int, None] = {}
        self._playing: dict[int, float] = {}
        self._typical_seconds = 0.0

    def ask(self, worker: int, now: float) -> None:
        """The worker has ended its turn, if it had one. Asking again does not lose it its place."""
        if (began := self._playing.pop(worker, None)) is not None:
            self._typical_seconds += 0.1 * (now - began - self._typical_seconds)
        self._queue.setdefault(worker)

    def in_flight(self, now: float) -> int:
        """A worker that is long overdue may be dead or in a debugger, and does not count."""
        patience = max(MIN_TURN_SECONDS, 4 * self._typical_seconds)
        return sum(now - began < patience for began in self._playing.values())

    def grant(self, now: float) -> Iterator[int]:
        for worker in list(self._queue)[: max(self._limit - self.in_flight(now), 0)]:
            del self._queue[worker]
            self._playing[worker] = now
            yield worker
