"""What tells runs apart. Runs are pooled only if they differ in nothing but their seed and their placement."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.config.stored import flatten, public_settings, stored_profile
from rlaunch.results import commands
from rlaunch.runs.rundir import RunDir

Settings = dict[str, Any]
MAX_LABEL = 40
# Where a run was placed and how it was watched, which does not change what it learned.
_INCIDENTAL_SECTIONS = (
    "seed", "description", "version", "python", "gpus", "cpus", "memory", "ports", "tensorboard", "tensorboard_host",
    "htop", "layout", "pdb", "visualise", "supervision", "checkpoints", "clip_every_seconds", "patience_steps",
    "slurm", "holdout", "notify", "send_environ",
)  # fmt: skip
_INCIDENTAL = re.compile(
    rf"({'|'.join(_INCIDENTAL_SECTIONS)})(\..*)?|metrics\.stall_timeout|server\.host"
    r"|processes\.[^.]+\.(gpus|stall_timeout|stop_signal|restart|ready(\..*)?)"
    rf"|(vars|(processes\.[^.]+\.)?environ)\.(?i:{commands.SEED_NAME})"
    r"|(processes\.[^.]+\.)?environ\.(CUDA_VISIBLE_DEVICES|PYTHONHASHSEED)"
)
_COMMAND = re.compile(r"processes\.[^.]+\.command")
# Settings that may go with a task without making another method.
_OF_A_TASK = re.compile(r"env\..*|target_return|steps")


@dataclass(frozen=True)
class Secret:
    """A value of `environ`. It is compared, and never shown."""

    value: str

    def __repr__(self) -> str:
        return "<hidden>"


def _environ(run: RunDir) -> Settings:
    try:
        profile = stored_profile(run, with_environ=True)
    except PermissionError:  # another user's run, which may differ in anything
        return {"environ": Secret(str(run.path))}
    sections = {"": profile.environ} | {f"processes.{name}.": p.environ for name, p in profile.processes.items()}
    return {f"{at}environ.{name}": Secret(repr(own[name])) for at, own in sections.items() for name in own}


def _typed_seed(settings: Settings) -> int | None:
    """Takes a seed that was typed into a command out of it."""
    seeds = [value for key, value in settings.items() if re.fullmatch(rf"vars\.{commands.SEED_NAME}", key, re.I)]
    for key in filter(_COMMAND.fullmatch, settings):
        settings[key], seed = commands.take_seed(settings[key])
        seeds.append(seed)
    return next((int(seed) for seed in seeds if re.fullmatch(r"[0-9]{1,20}", str(seed))), None)


def settings_of(run: RunDir, profile: Profile) -> tuple[Settings, int]:
    """All that may have changed what the run learned, and its seed."""
    manifest, settings = run.manifest(), flatten(public_settings(profile)) | _environ(run)
    seed = _typed_seed(settings)
    commit = None if manifest.built_in else manifest.launches[-1].git_commit
    settings |= {"from": manifest.source, "code": manifest.code or commit}
    return settings, manifest.seed if seed is None else seed


def take_task(settings: Settings, key: str | None) -> tuple[str | None, Settings]:
    """The run's task, and its settings without that. `key` names a setting, a variable, or a script's option."""
    name = re.escape(key.lstrip("-")) if key else commands.TASK_NAME
    for setting in (key, f"vars.{key}") if key else ("env.id",):
        if settings.get(setting) is not None:
            return str(settings[setting]), settings | {setting: None}
    for setting in filter(_COMMAND.fullmatch, settings):
        command, task = commands.take_task(settings[setting], name)
        if task:
            used = {other: str(value) for other, value in settings.items() if f"{{{other}}}" in task}
            return placeholders.fill(task, used), settings | {setting: command} | dict.fromkeys(used)
    setting = next((other for other in settings if re.fullmatch(rf"vars\.{name}", other, re.I)), "")
    return (settings[setting], settings | {setting: None}) if setting else (None, settings)


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((key, _comparable(inner)) for key, inner in sorted(value.items()))
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value


def identity(settings: Settings) -> tuple[Any, ...]:
    return _comparable(settings)


def differing(settings: Sequence[Settings]) -> list[Settings]:
    """Of each, the settings in which they differ. Secrets are numbered, so that equal ones can be seen to be."""
    keys = [key for key in dict.fromkeys(key for one in settings for key in one) if not _INCIDENTAL.fullmatch(key)]
    shown: list[Settings] = [{} for _ in settings]
    for key in keys:
        values = [one.get(key) for one in settings]
        if len(distinct := dict.fromkeys(map(_comparable, values))) > 1:
            numbers = {value: number for number, value in enumerate(filter(None, distinct), 1)}
            for one, value in zip(shown, values, strict=True):
                one[key] = f"<hidden {numbers[value]}>" if isinstance(value, Secret) else value
    return shown


def methods(settings: Sequence[Settings], tasks: Sequence[str | None]) -> list[Settings]:
    """As `differing`, without the settings of the environment and the run's length that only follow the task."""
    shown = differing(settings)
    for key in list(filter(_OF_A_TASK.fullmatch, shown[0])):
        if len({(task, _comparable(one[key])) for task, one in zip(tasks, shown, strict=True)}) == len(set(tasks)):
            for one in shown:
                del one[key]
    return shown


def descriptions(settings: Sequence[Settings]) -> list[str]:
    """Each one's settings in a line. Of a command it has only the words that the others do not all share."""
    last_parts = Counter(key.rpartition(".")[2] for key in settings[0])
    described: list[list[str]] = [[] for _ in settings]
    for key in settings[0]:
        values = [one[key] for one in settings]
        name = key.rpartition(".")[2] if last_parts[key.rpartition(".")[2]] == 1 else key
        if _COMMAND.fullmatch(key):
            terms = [commands.terms(value or "") for value in values]
            shared = set(terms[0]).intersection(*terms)
            for words, own in zip(described, terms, strict=True):
                words += [term for term in own if term not in shared]
            continue
        for words, value in zip(described, values, strict=True):
            if value is not None:
                words.append(f"{name}={str(value)[:7] if key == 'code' else value}")
    return [" ".join(words) for words in described]


def labels(settings: Sequence[Settings], profiles: Sequence[str], names: Sequence[str]) -> list[str]:
    """A short, distinct name for each: its settings, or else its profile and its changes to that, or else `names`."""
    chosen = descriptions(settings)
    if len(set(profiles)) > 1 and not all(0 < len(label) <= MAX_LABEL for label in chosen):
        for profile in set(profiles):
            own = [index for index, other in enumerate(profiles) if other == profile]
            for index, changes in zip(own, descriptions(differing([settings[i] for i in own])), strict=True):
                chosen[index] = f"{profile} {changes}".strip()
    counts = Counter(chosen)
    chosen = [a if 0 < len(a) <= MAX_LABEL and counts[a] == 1 else b for a, b in zip(chosen, names, strict=True)]
    counts = Counter(chosen)
    return [label if counts[label] == 1 else f"{label} ({index})" for index, label in enumerate(chosen, 1)]
