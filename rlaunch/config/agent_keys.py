"""Which keys of a profile its agent and its task read, and what changes with the task."""

import json
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from yaml import MappingNode, Node

from rlaunch.algos.algorithms import AGENT_KEYS, ALGORITHMS
from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.binding import Binder, fold
from rlaunch.config.schema import Profile
from rlaunch.envs.families import built_in_family, clips_rewards, family_to_plan_for, known_spaces, unread_keys
from rlaunch.envs.settings import EnvSettings

_DEFAULTS = Profile(env=EnvSettings("none"))
# `rlaunch profiles` printed every key then, whoever read it. These stand together only in such a file.
_PRINTED_BY_0_1 = (
    {"agent.options", "agent.feudal", "optimizer.refresh_every"},
    {"processes", "tensorboard_host", "env.atari_rows", "env.max_steps"},
)


def _within(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def value_of(profile: Profile, key: str) -> Any:
    return attrgetter(key)(profile)


def with_value(section: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    return replace(section, **{name: with_value(getattr(section, name), rest, value) if rest else value})


def keys_of(section: Struct = _DEFAULTS, prefix: str = "") -> Iterator[str]:
    """Every dotted key that is no section."""
    for name in section.__struct_fields__:
        value = getattr(section, name)
        yield from keys_of(value, f"{prefix}{name}.") if isinstance(value, Struct) else [prefix + name]


def keys_in(node: Node, prefix: str = "") -> Iterator[tuple[str, Node]]:
    """The dotted keys that a file or a flag sets, sections too, each with the place where it stands."""
    for layer in document.layers(node) if isinstance(node, MappingNode) else ():
        for name, value in layer:
            yield (key := prefix + fold(str(name.value))), name
            yield from keys_in(value, f"{key}.")


# Keys that change nothing


def readers(key: str) -> list[str]:
    """The built-in agents that read a key."""
    built_in = {name: algorithm for name, algorithm in ALGORITHMS.items() if not algorithm.is_base}
    return [name for name, one in built_in.items() if _within(key, one.reads) or not _within(key, AGENT_KEYS)]


def _idle_in_task(profile: Profile) -> Iterator[tuple[str, str]]:
    env = profile.training_env
    yield from ((f"env.{key}", reason) for key, reason in unread_keys(env).items())
    if not family_to_plan_for(env).has_levels:
        yield "holdout", f"{env.id} has no levels to hold out"
    if not profile.agent.is_built_in:
        return
    parts, actions = known_spaces(env)
    if parts and "image" not in parts:
        for key in ("convolutions", "impala", "keypoints", "global_pool", "curiosity.convolutions"):
            yield f"agent.{key}", f"{env.id} gives no image"
    if parts and "grid" not in parts:
        yield "agent.grid_convolutions", f"{env.id} gives no grid"
    if actions not in (None, "box"):
        yield "agent.initial_std", f"{env.id} has no continuous actions"


def _switched_off(profile: Profile) -> Iterator[tuple[str, str]]:
    agent, curiosity = profile.agent, profile.agent.curiosity
    is_ours, own_features = agent.is_built_in, ("features", "forward_share", "detach_features")
    curious = [
        f"agent.curiosity.{key}" for key in curiosity.__struct_fields__ if key not in ("variant", "count_weight")
    ]
    rules: list[tuple[object, Iterable[str], str]] = [
        (is_ours, ["agent.options", "agent.trains_as"], "it is for an agent of your own"),
        (curiosity.variant == "none", curious, "agent.curiosity.variant is none"),
        (curiosity.variant != "action", [f"agent.curiosity.{key}" for key in own_features], "pixels are predicted"),
        (not curiosity.game_reward, ["agent.curiosity.negative_reward"], "agent.curiosity.game_reward is false"),
        (is_ours and not agent.normalises_rewards, ["agent.scaled_reward_limit", "agent.ppo.scale_gamma"],
         "agent.normalise_rewards is off"),
        (is_ours and not agent.normalise_advantages, ["agent.ppo.normalise_over"], "agent.normalise_advantages is off"),
        (is_ours and profile.training_env.augment != "random", ["agent.ppo.feature_matching_weight"],
         "env.augment is not random"),
        (is_ours and not agent.feudal.random_goals,
         ["agent.feudal.random_goal_steps", "agent.feudal.random_goal_half_life"], "agent.feudal.random_goals is 0"),
        (is_ours and not agent.dense and curiosity.variant == "none", ["agent.layer_norm"], "agent.dense is empty"),
        (is_ours and not agent.replays and agent.algorithm.loop != "central", ["agent.vtrace", "replay.capacity"],
         "agent.replays is 0"),
        (is_ours and agent.keypoints, ["agent.global_pool"], "agent.keypoints takes its place"),
        (is_ours and profile.steps is None, ["optimizer.anneal"], "there is no `steps` at which the rate could end"),
        (not profile.holdout.episodes, ["holdout.start_level", "holdout.num_levels"], "holdout.episodes is 0"),
    ]  # fmt: skip
    return ((key, reason) for is_off, keys, reason in rules if is_off for key in keys)


def ignored_keys(profile: Profile) -> dict[str, str]:
    """The keys that change nothing in this profile, each with the reason. A user's class may read all of `agent`."""
    if not profile.built_in:
        return {
            key: "your own scripts get only env.id" for key in keys_of() if _within(key, ["env"]) and key != "env.id"
        }
    agent, ignored = profile.agent, {}
    idle = [*_idle_in_task(profile), *_switched_off(profile)]
    for key in keys_of():
        is_known = agent.is_built_in or not (agent.parent_is_unknown or _within(key, ["agent"]))
        if is_known and _within(key, AGENT_KEYS) and not _within(key, agent.algorithm.reads):
            ignored[key] = f"the agent '{agent.name}' does not read it (it is for {', '.join(readers(key))})"
        elif reason := next((reason for section, reason in idle if _within(key, [section])), None):
            ignored[key] = reason
    return ignored


def refuse_ignored(given: Node, profile: Profile, as_written: Profile | None = None) -> None:
    """Refuses a value in a user's file or flag that would change nothing.

    A file's key may serve the profile `as_written`, before flags chose another agent or task.
    """
    places = dict(keys_in(given))
    if any(signs <= places.keys() for signs in _PRINTED_BY_0_1):
        return
    if not any(key.startswith((*AGENT_KEYS, "agent", "env.", "holdout")) for key in places):
        return
    also = ignored_keys(as_written or profile)
    for key, reason in ignored_keys(profile).items():
        if key in places and key in also and value_of(profile, key) != value_of(_DEFAULTS, key):
            where = document.where(places[key])
            raise UserError(f"{where}: {key}: this would change nothing, since {reason}. Remove it.")


def refuse_identical(jobs: Sequence[Profile]) -> None:
    """For a sweep, once the loop of a user's class is known: a key that no run reads must not vary."""
    if not all(job.built_in and not job.agent.is_built_in for job in jobs):
        return
    for key, reason in ignored_keys(jobs[0]).items():
        varies = any(value_of(job, key) != value_of(jobs[0], key) for job in jobs)
        if varies and all(key in ignored_keys(job) for job in jobs):
            raise UserError(f"{key}: the sweep would compare identical runs, since {reason}. Remove it.")


def without_ignored(settings: dict[str, Any], profile: Profile) -> dict[str, Any]:
    """The profile's `settings` as they are worth printing."""
    ignored = ignored_keys(profile)

    def kept(section: dict[str, Any], prefix: str) -> dict[str, Any]:
        entries = {name: value for name, value in section.items() if prefix + name not in ignored}
        for name, value in section.items():
            if any(key.startswith(f"{prefix}{name}.") for key in ignored) and isinstance(value, dict):
                entries[name] = kept(value, f"{prefix}{name}.")
                if not entries[name]:
                    del entries[name]
        return entries

    return kept(settings, "")


# Keys that 0.1 had


def _take(node: Node, key: str) -> tuple[Node, Node | None]:
    """A copy without the dotted key, and the key's value."""
    if not isinstance(node, MappingNode):
        return node, None
    name, _, rest = key.partition(".")
    entries, found = [], None
    for entry, value in node.value:
        if fold(str(entry.value)) == name:
            value, found = _take(value, rest) if rest else (None, value)
        if value is not None:
            entries.append((entry, value))
    return MappingNode(node.tag, entries, node.start_mark, node.end_mark), found


def without_retired(layers: Iterable[Node]) -> list[Node]:
    """Profiles that were written for 0.1 load, as long as today's keys can say the same."""
    return [part for layer in layers for part in _without_retired(layer)]


def _without_retired(layer: Node) -> Iterator[Node]:
    def read(key: str, kind: Any, absent: Any) -> Any:
        node = _take(layer, key)[1]
        return absent if node is None or document.is_null(node) else Binder().bind(kind, [node], (key,))

    rest, refresh = _take(layer, "optimizer.refresh_every")
    if refresh and read("optimizer.refresh_every", int, 40) != 40:
        raise UserError(f"{document.where(refresh)}: optimizer.refresh_every is gone, and is always 40. Remove it.")
    key = "agent.feudal.standardise_intrinsic"
    rest, standardise = _take(rest, key)
    if standardise and read(key, bool, False) != bool(read("agent.feudal.distance_weight", float, 0)):
        raise UserError(f"{document.where(standardise)}: {key} is gone, and is on where distance_weight is. Remove it.")
    rest, scale = _take(rest, "agent.ppo.scale_rewards")
    if refresh and fold(read("agent.name", str, "")) == "ppo":  # a printout gave a size that PPO did not read
        rest, _ = _take(rest, "agent.memory")
    yield rest
    if scale and not read("agent.normalise_rewards", bool, False):
        value = None if read("agent.ppo.scale_rewards", bool, True) else False  # null turns it on for PPO alone
        origin = scale.start_mark.name
        yield document.nest(["agent", "normalise_rewards"], document.from_value(value, origin), origin)


# Another task


def with_task_defaults(profile: Profile) -> Profile:
    """Settled once for a run, so that it keeps its rule wherever it is resumed or evaluated."""
    if not profile.built_in or profile.agent.clip_rewards is not None:
        return profile
    return with_value(profile, "agent.clip_rewards", clips_rewards(profile.training_env))


def _typed(value: Any) -> str:
    return shlex.quote(json.dumps(value, separators=(",", ":")))


# Settings that suit one task: the value that switches each off, and what it does.
_MADE_FOR_A_TASK = {
    "target_return": (None, "ends the run at that return"),
    "agent.clip_rewards": (False, "clips each reward to between -1 and 1"),
    "agent.reward_scale": (1, "multiplies each reward"),
    "env.max_steps": (None, "cuts episodes off"),
}


def task_change_notice(before: Profile, after: Profile, given: Collection[str]) -> list[str]:
    """For `-e`. `given` are the folded keys that the command line sets, which the user has chosen for the new task."""
    if not (before.built_in and after.built_in):
        return []
    old, new = before.training_env.id, after.training_env.id
    if built_in_family(old) == built_in_family(new):
        return []
    lines = [
        f"  {key}={_typed(value)} {effect}. To do without it: --set {key}={_typed(neutral)}"
        for key, (neutral, effect) in _MADE_FOR_A_TASK.items()
        if (value := value_of(after, key)) not in (None, neutral) and key not in given
    ]
    lines += [
        f"  env.{key} are still passed to the environment."
        for key in ("options", "wrappers")
        if getattr(before.training_env, key) and getattr(before.training_env, key) == getattr(after.training_env, key)
    ]
    return [f"These settings were made for {old}, and may not suit {new}:", *lines] if lines else []
