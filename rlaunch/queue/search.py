"""A search in progress: Optuna draws settings and judges curves, through ask and tell.

The study lives in memory and is rebuilt from the sweep's own record of trials. So a search needs no database, which
a shared file system could not hold safely, and it goes on wherever it was killed.
"""

import bisect
import math
import warnings
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from rlaunch.queue.search_space import Distribution, Search, Trial, Trials
from rlaunch.runs.files import Record

# Successive halving: a trial goes past each of these eighths of its steps only if it is in the better half.
JUDGED_AT_EIGHTHS = (1, 2, 4)
# With fewer trials at that point to compare with, being behind says little.
MIN_RIVALS = 2

Curve = Sequence[tuple[int, float]]

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def _for_optuna(distribution: Distribution) -> BaseDistribution:
    low, high, is_log = distribution.low, distribution.high, distribution.shape.startswith("log")
    if distribution.choices:
        return CategoricalDistribution(distribution.choices)
    if distribution.is_whole:
        return IntDistribution(int(low), int(high), log=is_log)
    return FloatDistribution(low, high, log=is_log)


class Study:
    def __init__(self, search: Search, record: Record[Trials], trials: Trials, seed: int, steps: int | None) -> None:
        """Without `steps`, the first trial to finish shows how long a whole one is."""
        self._search, self._record, self._stored, self._seed = search, record, trials, seed
        self._stored.full_steps = self._stored.full_steps or steps
        self._space = {key: _for_optuna(distribution) for key, distribution in search.space.items()}
        self._study = optuna.create_study(
            direction="minimize" if search.minimize else "maximize",
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            sampler=optuna.samplers.RandomSampler(),
        )
        self._handles: list[optuna.Trial] = []
        for index, trial in enumerate(self.trials):
            self._study.enqueue_trial(trial.drawn)
            self._handles.append(self._study.ask(self._space))
            for eighths, value in sorted(trial.reports.items()):
                self._report(index, int(eighths), value)
            if trial.state != "open":
                self._tell(index)

    @property
    def trials(self) -> list[Trial]:
        return self._stored.trials

    def draw(self) -> None:
        """Add a trial. Each has its own seed, so a search that was interrupted does not draw the same again."""
        seed = (self._seed * 100_003 + len(self.trials)) % 2**32
        if self._search.sampler == "random":
            self._study.sampler = optuna.samplers.RandomSampler(seed)
        else:
            self._study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True)
        self._handles.append(self._study.ask(self._space))
        self.trials.append(Trial(drawn=self._handles[-1].params))
        self._record.write(self._stored)

    def _report(self, index: int, eighths: int, value: float) -> bool:
        self._handles[index].report(value, eighths)
        return self._handles[index].should_prune()

    def _tell(self, index: int) -> None:
        trial = self.trials[index]
        state = {"finished": TrialState.COMPLETE, "pruned": TrialState.PRUNED}.get(trial.state, TrialState.FAIL)
        self._study.tell(self._handles[index], trial.value if trial.state == "finished" else None, state)

    def _points(self, index: int) -> list[tuple[int, int]]:
        """Where the trial has yet to be judged, in eighths and in steps."""
        trial, full_steps = self.trials[index], self._stored.full_steps
        if not (self._search.prune and full_steps) or trial.is_behind:
            return []
        passed = max(map(int, trial.reports), default=0)
        return [(eighths, full_steps * eighths // 8) for eighths in JUDGED_AT_EIGHTHS if eighths > passed]

    def next_point(self, index: int) -> int | None:
        points = self._points(index) if index < len(self.trials) else []
        return points[0][1] if points else None

    def judge(self, index: int, curve: Curve, may_prune: bool = True) -> bool:
        """Take in the points that the curve has passed since last time. Whether the trial should stop."""
        trial = self.trials[index]
        for eighths, step in self._points(index) if curve else ():
            if trial.is_behind or not curve[0][0] <= step <= curve[-1][0]:
                continue
            value = curve[bisect.bisect_right(curve, step, key=lambda point: point[0]) - 1][1]
            rivals = sum(str(eighths) in other.reports for other in self.trials)
            if math.isfinite(value):
                trial.reports[str(eighths)] = value
            is_behind = not math.isfinite(value) or (self._report(index, eighths, value) and rivals >= MIN_RIVALS)
            if is_behind and may_prune:
                trial.is_behind = True
                trial.reason = f"its {self._search.metric} of {value:.4g} at step {step:,} was behind the other trials"
            self._record.write(self._stored)
        return trial.is_behind

    def close(self, index: int, curve: Curve, has_finished: bool, failure: str | None = None) -> None:
        """Give a trial its result, once its run has ended for good."""
        trial, metric = self.trials[index], self._search.metric
        if curve:
            trial.step, trial.value = curve[-1][0], curve[-1][1] if math.isfinite(curve[-1][1]) else None
        if has_finished and trial.value is not None:
            self._stored.full_steps = self._stored.full_steps or trial.step
            trial.state, trial.reason, trial.is_behind = "finished", None, False
            self.judge(index, curve, may_prune=False)
        elif has_finished:
            trial.state, trial.reason = "failed", f"its {metric} is not finite" if curve else f"it logged no {metric}"
        elif trial.is_behind:
            trial.state = "pruned"
        else:
            trial.state, trial.reason = "failed", failure
        self._tell(index)
        self._record.write(self._stored)
