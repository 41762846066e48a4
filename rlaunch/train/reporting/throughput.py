"""The speed of training, measured over whole rounds of playing and learning."""

from collections import deque

WINDOW_SECONDS = 10.0
# Workers' first reports arrive together, so a shorter span would give millions of steps a second.
MIN_SECONDS = 0.25


class Throughput:
    """PPO may play for seconds and then learn for minutes, so a fixed window would see only one of the two."""

    def __init__(self) -> None:
        self._round_starts: deque[tuple[float, int]] = deque()
        self._updates: int | None = None

    def note_steps(self, now: float, step: int, updates: int) -> None:
        """A round starts with the first steps after an update."""
        if updates == self._updates:
            return
        self._updates = updates
        self._round_starts.append((now, step))
        while len(self._round_starts) > 2 and now - self._round_starts[1][0] > WINDOW_SECONDS:
            self._round_starts.popleft()

    def steps_per_second(self, now: float, step: int) -> float:
        if not self._round_starts:
            return 0.0
        (start, first_step), (end, last_step) = self._round_starts[0], self._round_starts[-1]
        if now - end > end - start or end - start < MIN_SECONDS:  # the first round, or one so slow that it must count
            end, last_step = now, step
        return round((last_step - first_step) / (end - start), 1) if end - start >= MIN_SECONDS else 0.0
