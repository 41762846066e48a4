"""Which of a script's scalars is its return, and how many of a scalar's values make a mean."""

import re
from collections.abc import Container

DEFAULT_WINDOW = 20
# In order of preference, each with whether the library logs a mean over episodes.
USUAL_RETURN_TAGS = {
    "charts/avg_episodic_return": True,  # CleanRL with EnvPool, which logs the next one too
    "charts/episodic_return": False,  # CleanRL
    "rollout/ep_rew_mean": True,  # Stable-Baselines3
    "eval/mean_reward": True,  # its EvalCallback
    "reward/reward": True,  # Sample Factory
    # Tianshou's training return covers only the episodes that ended in one collection, which is often one.
    "test/returns_stat/mean": True,  # Tianshou 1 and 2
    "test/reward": True,  # Tianshou 0.x
    "training/returns_stat/mean": True,
    "train/returns_stat/mean": True,
    "train/reward": False,  # many other scripts use this name for single episodes
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_WORDS_FOR_A_MEAN = {"mean", "avg", "average", "averaged", "smoothed", "ema"}


def usual_return_tag(logged: Container[str]) -> str | None:
    return next((tag for tag in USUAL_RETURN_TAGS if tag in logged), None)


def is_mean(tag: str) -> bool:
    return USUAL_RETURN_TAGS.get(tag) or any(word.lower() in _WORDS_FOR_A_MEAN for word in _WORD.findall(tag))


def default_window(tag: str) -> int:
    return 1 if is_mean(tag) else DEFAULT_WINDOW
