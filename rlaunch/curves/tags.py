"""What the names in a log mean: which is the return, which counts the steps, and which is a mean already."""

import re
from collections.abc import Collection, Iterable

RETURN = "return"
DEFAULT_WINDOW = 20
# In order of preference, each with whether the library logs a mean over episodes.
USUAL_RETURN_TAGS = {
    "charts/avg_episodic_return": True,  # CleanRL with EnvPool, which logs the next one too
    "charts/episodic_return": False,  # CleanRL
    "rollout/ep_rew_mean": True,  # Stable-Baselines3
    "monitor/r": False,  # its Monitor
    "eval/mean_reward": True,  # its EvalCallback
    "reward/reward": True,  # Sample Factory
    # Tianshou's training return covers only the episodes that ended in one collection, which is often one.
    "test/returns_stat/mean": True,  # Tianshou 1 and 2
    "test/reward": True,  # Tianshou 0.x
    "training/returns_stat/mean": True,
    "train/returns_stat/mean": True,
    "train/reward": False,  # many other scripts use this name for single episodes
    "episode/score": False,  # DreamerV3
    "env_runners/episode_return_mean": True,  # RLlib
    "env_runners/episode_reward_mean": True,
    "episode_reward_mean": True,
    "ray/tune/env_runners/episode_return_mean": True,  # its events
    "ray/tune/env_runners/episode_reward_mean": True,
    "ray/tune/episode_reward_mean": True,
    "eprewmean": True,  # OpenAI Baselines
    "AverageEpRet": True,  # Spinning Up
}
# Columns that count steps since the start, in order of preference.
USUAL_STEP_COLUMNS = (
    "time/total_timesteps",  # Stable-Baselines3
    "num_env_steps_sampled_lifetime",  # RLlib
    "env_runners/num_env_steps_sampled_lifetime",
    "timesteps_total",
    "totalenvinteracts",  # Spinning Up
    "misc/total_timesteps",  # OpenAI Baselines
    "global_step",
    "trainer/global_step",  # Lightning in Weights & Biases
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MEAN = {"mean", "avg", "average", "averaged", "smoothed", "ema"}
_EVALUATION = {"eval", "evals", "evaluation", "evaluator", "evaluate", "test", "tester", "val", "valid", "validation"}
_RETURN = {"return", "returns", "reward", "rewards", "rew", "ret", "score", "scores"}
# With these a return is still the task's own. With any other word, as in `reward_loss`, it may be anything.
_OF_A_RETURN = _MEAN | _EVALUATION | {
    "episode", "episodes", "episodic", "ep", "total", "sum", "cumulative", "train", "training", "rollout", "charts",
    "metrics", "stats", "env", "per",
}  # fmt: skip
_STEP = {"step", "steps", "timestep", "timesteps", "frame", "frames", "interactions"}
_TOTAL = {"total", "global", "cumulative", "lifetime"}
_OF_A_STEP = _TOTAL | {"env", "environment", "agent", "num", "n", "time", "train", "count", "charts", "sampled"}
_ROUND = {"iteration", "iterations", "iter", "itr", "update", "updates", "episode", "episodes", "ep", "epoch", "epochs"}
_OF_A_ROUND = _OF_A_STEP | {"training", "i", "id", "index", "idx", "number"}


def words(name: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(name)}


def is_evaluation(name: str) -> bool:
    return bool(words(name) & _EVALUATION)


def _folded(name: str) -> str:
    return re.sub(r"[ -]", "_", name.lower())


def find(name: str, logged: Collection[str]) -> str | None:
    """The logged name that is this one, even if a spreadsheet has changed its case or its spaces."""
    return name if name in logged else next((one for one in logged if _folded(one) == _folded(name)), None)


def return_candidates(logged: Iterable[str]) -> list[str]:
    return [tag for tag in logged if words(tag) & _RETURN]


def return_tag(logged: Collection[str]) -> str | None:
    """A library's own tag, or else the only one that is plainly a return."""
    lowered = {_folded(tag): tag for tag in logged}
    if usual := next((lowered[tag.lower()] for tag in USUAL_RETURN_TAGS if tag.lower() in lowered), None):
        return usual
    plain = [tag for tag in return_candidates(logged) if words(tag) <= _RETURN | _OF_A_RETURN]
    training = [tag for tag in plain if not is_evaluation(tag)] or plain
    return training[0] if len(training) == 1 else None


def step_rank(column: str) -> int | None:
    """How well a column would serve as the step, where the lowest is best. None if it would not."""
    if _folded(column) in USUAL_STEP_COLUMNS:
        return USUAL_STEP_COLUMNS.index(_folded(column)) - len(USUAL_STEP_COLUMNS)
    own = words(column)
    if column == "_step":  # Weights & Biases counts the calls of `log`, unless it is given a step
        return 2
    if own & _STEP and own <= _STEP | _OF_A_STEP:
        return 0 if own & _TOTAL else 1
    return 3 if own & _ROUND and own <= _ROUND | _OF_A_ROUND else None


def default_window(tag: str) -> int:
    return (
        1 if USUAL_RETURN_TAGS.get(_folded(tag), USUAL_RETURN_TAGS.get(tag)) or words(tag) & _MEAN else DEFAULT_WINDOW
    )
