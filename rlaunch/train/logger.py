"""What a training loop reports: progress, the learning curve, TensorBoard and checkpoints."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from statistics import fmean, pstdev
from typing import Any

from rlaunch.algos.agent import Agent
from rlaunch.config.schema import Profile
from rlaunch.config.stored import public_settings
from rlaunch.curves.store import CurveWriter
from rlaunch.envs.base import Episode
from rlaunch.runs.records import Progress
from rlaunch.runs.rundir import RunDir
from rlaunch.train import checkpoint
from rlaunch.train.checkpoint import Checkpoint, Tally
from rlaunch.train.events import EventFile

WINDOW_SECONDS = 10.0
# Workers' first reports arrive together, so a shorter span would give millions of steps a second.
MIN_SECONDS = 0.25
PROGRESS_SECONDS = 0.5
MAX_ROW_SECONDS = 10.0


class Throughput:
    """The speed over whole rounds, since PPO may play for seconds and then learn for minutes."""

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


class MetricsLogger:
    def __init__(self, run: RunDir, profile: Profile, agent: Agent, tally: Tally) -> None:
        self._run, self._profile, self._agent, self.tally = run, profile, agent, tally
        self._curves = CurveWriter(run, tally.step)
        if (best := checkpoint.best_return_saved(run)) is not None:
            tally.best_return = best
        self._events = EventFile(run.events)
        self._events.discard_after(tally.step)
        self._scalars: dict[str, list[float]] = defaultdict(list)
        self._latest_scalars: dict[str, float] = {}
        self._lengths: list[int] = []
        self._returns: list[float] = []
        self._facts: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=profile.return_window))
        self._throughput = Throughput()
        self._last_step_time: float | None = None
        self._next_progress = self._next_row = 0.0
        self._row_step = self._saved_step = tally.step
        self._saved_at = time.monotonic()

    @property
    def mean_return(self) -> float | None:
        return fmean(self.tally.recent_returns) if self.tally.recent_returns else None

    @property
    def _window_is_full(self) -> bool:
        return len(self.tally.recent_returns) >= self._profile.return_window

    def goal_reached(self) -> str | None:
        steps, target = self._profile.steps, self._profile.target_return
        if target is not None and self._window_is_full and fmean(self.tally.recent_returns) >= target:
            return f"it reached a mean return of {target:g} at step {self.tally.step:,}"
        return f"it reached {steps:,} steps" if steps and self.tally.step >= steps else None

    def count(self, steps: int, episodes: Iterable[Episode], scalars: Mapping[str, float]) -> None:
        tally, window, now = self.tally, self._profile.return_window, time.monotonic()
        if self._last_step_time is None:
            self._next_progress = 0
        tally.seconds += now - (self._last_step_time or now)
        self._last_step_time = now
        tally.step += steps
        if steps:
            self._throughput.note_steps(now, tally.step, tally.updates)
        for _, score, length, facts in episodes:
            tally.episodes += 1
            if not math.isfinite(score):
                score = math.nan  # which makes the mean NaN for as long as it is in the window
            elif tally.episodes <= window:
                tally.first_returns.append(score)
            tally.recent_returns = [*tally.recent_returns, score][-window:]
            self._returns.append(score)
            self._lengths.append(length)
            for name, value in facts.items():
                self._facts[name].append(value)
        for name, value in scalars.items():
            if math.isfinite(value):
                self._scalars[name].append(value)

    def _progress(self, now: float) -> Progress:
        tally = self.tally
        speed = self._throughput.steps_per_second(now, tally.step)
        seconds, scalars = round(tally.seconds, 2), self._latest_scalars
        return Progress(tally.step, seconds, speed, tally.episodes, self.mean_return, scalars, tally.updates)

    def _close_row(self) -> None:
        means = {name: float(f"{fmean(values):.5g}") for name, values in self._scalars.items()}
        tags = {f"model/{name}": mean for name, mean in means.items()}
        if self._returns:
            tags["global/episode_reward"] = fmean(self._returns)
            tags["global/episode_length"] = fmean(self._lengths)
            tags["global/mean_return"] = fmean(self.tally.recent_returns)
        facts = {name: round(fmean(values), 4) for name, values in self._facts.items()}
        if (held_out := self._profile.holdout.episodes and self._run.held_out.read()) and held_out.step:
            facts["test_return"] = held_out.mean_return
        self._events.add_scalars(self.tally.step, tags | {f"global/{name}": mean for name, mean in facts.items()})
        # A row may come between two updates, and the latest losses still hold then.
        self._latest_scalars = self._latest_scalars | means | facts
        if (max_entropy := self._agent.action_distribution.max_entropy) is not None:
            self._latest_scalars |= {"max_entropy": round(max_entropy, 4)}
        if (first := self.tally.first_returns) and self.tally.episodes >= self._profile.return_window:
            self._latest_scalars |= {"first_return": fmean(first), "first_return_deviation": pstdev(first)}
        for collected in (self._scalars, self._returns, self._lengths):
            collected.clear()

    def repeat_row(self) -> None:
        """The next row may be for the same step as the last, since more is known of that step now."""
        self._row_step = self.tally.step - 1

    def publish(self, force: bool = False) -> None:
        now, step = time.monotonic(), self.tally.step
        if now < self._next_progress and not force:
            return
        self._next_progress = now + PROGRESS_SECONDS
        adds_row = step > self._row_step and (force or now >= self._next_row)
        if adds_row:
            self._close_row()
        progress = self._progress(now)
        self._run.progress.write(progress)
        if adds_row:
            # Rows thin out with age: a run of seconds gets a curve, and a run of days a small file.
            self._next_row, self._row_step = now + min(self.tally.seconds / 200, MAX_ROW_SECONDS), step
            self._curves.add(progress)
            self._events.add_scalars(step, {"global/steps_per_second": progress.steps_per_second})
            self._events.flush()

    @property
    def has_unsaved_steps(self) -> bool:
        return self.tally.step > self._saved_step

    @property
    def checkpoint_is_due(self) -> bool:
        return self.has_unsaved_steps and time.monotonic() - self._saved_at >= self._profile.checkpoints.every_seconds

    def save(self, optimizer: dict[str, Any]) -> None:
        run, tally, score = self._run, self.tally, self.mean_return
        paths = [run.checkpoint(tally.step)]
        best = -math.inf if tally.best_return is None else tally.best_return
        if self._window_is_full and score is not None and score > best:
            tally.best_return = score
            paths.insert(0, run.best_checkpoint)
        saved = Checkpoint(
            profile=public_settings(self._profile),
            spaces=self._agent.spaces,
            tally=tally,
            weights=self._agent.state_dict(),
            optimizer=optimizer,
            wrapper_state=run.wrapper_state.read() or {},
        )
        checkpoint.save(saved, *paths)
        self._saved_step, self._saved_at = tally.step, time.monotonic()
        # A checkpoint beyond this step is a damaged one that a resume passed over.
        steps = run.saved_steps()
        kept = [step for step in steps if step <= tally.step][: self._profile.checkpoints.keep]
        for step in set(steps).difference(kept):
            run.checkpoint(step).unlink()
