"""A profile is made for one task. When `-e` names another, these of its settings may no longer fit."""

import json
import shlex
from collections.abc import Collection, Iterator
from typing import Any

from rlaunch.config.binding import fold
from rlaunch.config.schema import Profile
from rlaunch.envs.families import built_in_family
from rlaunch.envs.settings import ATARI_SCREEN_ROWS


def _suspects(before: Profile, after: Profile) -> Iterator[tuple[str, Any, Any, str]]:
    """Each one's key, its value, the value that switches it off, and what it does."""
    (old_family, _), (family, _) = (built_in_family(profile.training_env.id) for profile in (before, after))
    env, agent = after.training_env, after.agent
    yield "target_return", after.target_return, None, "ends the run at that return"
    if family is not old_family or not family.similar_rewards:
        yield "agent.clip_rewards", agent.clip_rewards, False, "clips each reward to between -1 and 1"
        yield "agent.reward_scale", agent.reward_scale, 1, "multiplies each reward"
    if family.crops:
        yield "env.atari_rows", env.atari_rows, ATARI_SCREEN_ROWS, "hides the rest of the screen"
    yield "env.max_steps", env.max_steps, None, "cuts episodes off"


def _typed(value: Any) -> str:
    return shlex.quote(json.dumps(value, separators=(",", ":")))


def task_change_notice(before: Profile, after: Profile, given: Collection[str]) -> list[str]:
    """`given` are the folded keys that the command line sets, which the user has chosen for the new task."""
    if not after.built_in:
        return []
    old, new = before.training_env.id, after.training_env.id
    if built_in_family(old) == built_in_family(new):
        return []
    lines = [
        f"  {key}={_typed(value)} {effect}. To do without it: --set {key}={_typed(neutral)}"
        for key, value, neutral, effect in _suspects(before, after)
        if value != neutral and fold(key) not in given
    ]
    lines += [
        f"  env.{key} are still passed to the environment."
        for key in ("options", "wrappers")
        if getattr(before.training_env, key) and getattr(before.training_env, key) == getattr(after.training_env, key)
    ]
    return [f"These settings were made for {old}, and may not suit {new}:", *lines] if lines else []
