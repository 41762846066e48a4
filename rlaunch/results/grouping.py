"""What tells runs apart, and what to call them. Runs are pooled if they differ only in their seed and placement."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rlaunch.config import placeholders
from rlaunch.config.schema import Profile
from rlaunch.config.stored import flatten, public_settings, stored_profile
from rlaunch.runs import private
from rlaunch.runs.records import Manifest
from rlaunch.runs.rundir import RunDir

Settings = dict[str, Any]
Command = str | Sequence[str]
Key = TypeVar("Key", bound=Hashable)

MAX_LABEL = 48
SEED_NAME = r"(?:\w+\.)*(?:(?:random|rng|torch|manual)[-_])?seed"
TASK_NAME = r"(?:\w+\.)*(?:(?:env|environment|task|game)(?:[-_.]?(?:id|name))?)"
# Where a run was placed and how it was watched, which does not change what it learned.
_INCIDENTAL_SECTIONS = (
    "seed", "description", "version", "python", "gpus", "cpus", "memory", "ports", "tensorboard", "tensorboard_host",
    "htop", "layout", "pdb", "visualise", "supervision", "checkpoints", "clip_every_seconds", "patience_steps",
    "slurm", "holdout", "notify", "send_environ", "threads",
)  # fmt: skip
_INCIDENTAL = re.compile(
    rf"({'|'.join(_INCIDENTAL_SECTIONS)})(\..*)?|metrics\.(stall_timeout|minimize)|server\.host"
    r"|processes\.[^.]+\.(gpus|python|stall_timeout|stop_signal|restart|(ready|health)(\..*)?)"
    rf"|(vars|(processes\.[^.]+\.)?environ)\.(?i:{SEED_NAME})"
    r"|(processes\.[^.]+\.)?environ\.(CUDA_VISIBLE_DEVICES|PYTHONHASHSEED)"
    r"|packages\.(pip|setuptools|wheel|uv)"
)
_COMMAND = re.compile(r"processes\.[^.]+\.command")
# Settings that may go with a task without making another method.
_OF_A_TASK = re.compile(r"env\..*|target_return|steps")
# An option or a variable that says where a run's outputs go, or what they are called.
_OUTPUT_NAME = (
    r"(?:[\w.-]*[-_.])?(?:(?:log|out|output|save|result|run|work|exp|experiment|checkpoint|ckpt|tb|tensorboard|wandb)s?"
    r"(?:[-_.]?(?:dir|path|folder|file|name|id|log|prefix))?|name|tag|label|comment|suffix|o)"
)
# The texts in which a seed may stand again: an output's name, another seed, and any path that says `seed` or `logs/`.
_MAY_HOLD_SEED = re.compile(
    rf"""(?<![^\s\0"'])(?:((?:--?(?:{_OUTPUT_NAME}|[\w.-]*seed)[=\s\0]+|\+?{_OUTPUT_NAME}=)[^\s\0]+)"""
    r"""|[^\s\0]*(?:seed[-_=]?\d|[-_/]s\d|\b(?:logs?|runs?|out|outputs?|results?)/)[^\s\0]*)""",
    re.I,
)
# In a path that may be an input's, only a number that is called a seed, or is a whole name.
_SEED_IN_PATH = re.compile(r"(?:(?<=seed)|(?<=seed[-_=])|(?<=[-_/]s))\d+|(?<=/)\d+(?![^/])", re.I)
# An option that says only where the outputs go.
_FOLDER_NAME = (
    r"(?:[\w.-]*[-_.])?(?:(?:log|out|output|save|result|run|tb)s?[-_.]?(?:dir|path|folder)|run[-_]?(?:name|id))"
)
# Words are joined by NUL, so that one pattern serves a list, a line, and a line that is handed to a shell.
_GAP = "\0"


@dataclass(frozen=True)
class Hidden:
    """The value of a variable that may be a secret. It is compared, and never shown."""

    value: str

    def __repr__(self) -> str:
        return "<hidden>"


def indices(keys: Iterable[Key]) -> dict[Key, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found


# Command lines


def _text(command: Command) -> str:
    return command if isinstance(command, str) else _GAP.join(command)


def _like(command: Command, text: str) -> Command:
    return text if isinstance(command, str) else text.split(_GAP)


def _take_option(command: Command, name: str, value: str, stand_in: str) -> tuple[Command, str | None]:
    """The command with `stand_in` for the value of the first `--name value`, `--name=value` or `name=value`."""
    text = _text(command)
    pattern = rf"""(?<![^\s\0"'])(?:--?{name}(?:=|[\s\0]+)|\+?{name}=)({value})(?![^\s\0"';&|])"""
    if not (match := re.search(pattern, text, re.I)):
        return command, None
    return _like(command, text[: match.start(1)] + stand_in + text[match.end(1) :]), match[1]


def _terms(command: Command) -> list[str]:
    """The command's words, with `--lr 0.1` as `lr=0.1`. The options at its end are sorted, if none is repeated."""
    words = [command] if isinstance(command, str) else list(command)
    with suppress(ValueError):
        words = placeholders.split_command(command) if isinstance(command, str) else words
    found: list[str] = []
    awaits_value, fixed = False, 0
    for word in (part for whole in words for part in whole.split() or [""]):
        is_flag = re.match(r"--?[A-Za-z]", word) is not None
        if awaits_value and not is_flag:
            found[-1] += f"={word}"
        else:
            found.append(word.lstrip("-") if is_flag else word)
            fixed = fixed if is_flag or "=" in word else len(found)
        awaits_value = is_flag and "=" not in word
    names = [term.partition("=")[0] for term in found[fixed:]]
    return found[:fixed] + (sorted(found[fixed:]) if len(set(names)) == len(names) else found[fixed:])


# One run's settings


def _variables(run: RunDir, manifest: Manifest) -> Settings:
    """The public record serves wherever it can, since a run from another machine comes without its `environ`."""
    settings: Settings = {}
    try:
        profile = stored_profile(run, with_environ=True)
    except PermissionError:  # another user's run, which may differ in anything
        settings["environ"] = Hidden(str(run.path))
    else:
        sections = {"": profile.environ} | {f"processes.{name}.": p.environ for name, p in profile.processes.items()}
        settings |= {f"{at}environ.{name}": Hidden(repr(own[name])) for at, own in sections.items() for name in own}
        settings |= {key: own.value.strip("'") for key, own in settings.items() if _INCIDENTAL.fullmatch(key)}
    for name, value in manifest.variables.items():
        process, _, name = name.rpartition(".")
        key = f"processes.{process}.environ.{name}" if process else f"environ.{name}"
        settings[key] = Hidden(value) if value.startswith("#") else value
    return settings


def _packages(manifest: Manifest) -> Settings:
    """A build's suffix, as in 2.6.0+cu124, says only where it ran."""
    versions = defaultdict(set)
    for launch in manifest.launches:
        for packages in (launch.packages, *launch.other_pythons.values()):
            for name, version in packages.items():
                versions[f"packages.{name.lower()}"].add(version.partition("+")[0])
    return {key: "/".join(sorted(own)) for key, own in versions.items()}


def _typed_seed(settings: Settings) -> int | None:
    """Takes a seed that was typed into a command out of it."""
    seeds = []
    for key in filter(_COMMAND.fullmatch, settings):
        settings[key], seed = _take_option(settings[key], SEED_NAME, r"\d{1,20}", "{seed}")
        seeds.append(seed)
    seeds += [value for key, value in settings.items() if re.fullmatch(rf"(vars|.*environ)\.{SEED_NAME}", key, re.I)]
    return next((int(str(seed)) for seed in seeds if re.fullmatch(r"[0-9]{1,20}", str(seed))), None)


def settings_of(run: RunDir, profile: Profile) -> tuple[Settings, int]:
    """All that may have changed what the run learned, and its seed."""
    manifest, settings = run.manifest(), flatten(public_settings(profile))
    commit = None if manifest.built_in else manifest.launches[-1].git_commit
    after = manifest.after if "{after." in str(settings) else None
    settings |= _variables(run, manifest) | {"from": manifest.source, "after": after, "code": manifest.code or commit}
    seed = _typed_seed(settings)
    return settings | _packages(manifest), manifest.seed if seed is None else seed


def take_task(settings: Settings, key: str | None) -> tuple[str | None, Settings]:
    """The run's task, and its settings without that. `key` names a setting, a variable, or a script's option."""
    name = re.escape(key.lstrip("-")) if key else TASK_NAME
    for setting in (key, f"vars.{key}") if key else ("env.id",):
        if settings.get(setting) is not None:
            return str(settings[setting]), settings | {setting: None}
    for setting in filter(_COMMAND.fullmatch, settings):
        command, task = _take_option(settings[setting], name, r"""[^-\s\0"';&|][^\s\0"';&|]*""", "{task}")
        if task:
            text = _MAY_HOLD_SEED.sub(lambda output: output[0].replace(task, "{task}"), _text(command))  # noqa: B023
            used = {other: str(value) for other, value in settings.items() if f"{{{other}}}" in task}
            return placeholders.fill(task, used), settings | {setting: _like(command, text)} | dict.fromkeys(used)
    setting = next((other for other in settings if re.fullmatch(rf"vars\.{name}", other, re.I)), "")
    return (settings[setting], settings | {setting: None}) if setting else (None, settings)


# Several runs' settings


def _plain_number(text: str) -> str:
    """1e-3 is 0.001. 3.10 may be a version and 1.0 is no integer, so only an exponent is written out."""
    return repr(float(text)) if re.fullmatch(r"-?(\d+\.?\d*[eE]-\d+|0\.\d*[1-9])", text) else text


def _comparable(value: Any, key: str = "") -> Any:
    if value and _COMMAND.fullmatch(key):
        return tuple((name, _plain_number(own)) for name, _, own in (term.rpartition("=") for term in _terms(value)))
    if isinstance(value, str) and key.startswith("vars."):
        return _plain_number(value)
    if isinstance(value, dict):
        return tuple((name, _comparable(inner, name)) for name, inner in sorted(value.items()))
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value


def identity(settings: Settings) -> tuple[Any, ...]:
    return _comparable(settings)


def _with_output_numbers(settings: Settings, change: Callable[[re.Match[str]], str]) -> Settings:
    """The settings, with `change` applied to the match of each number that may be the seed again."""

    def changed(text: str) -> str:
        return _MAY_HOLD_SEED.sub(lambda found: re.sub(r"\d+" if found[1] else _SEED_IN_PATH, change, found[0]), text)

    result = dict(settings)
    for key, value in settings.items():
        if _COMMAND.fullmatch(key):
            result[key] = _like(value, changed(_text(value)))
        elif (
            isinstance(value, str) and not _INCIDENTAL.fullmatch(key) and re.match(r"vars\.|metrics\.file|.*cwd$", key)
        ):
            is_output = re.fullmatch(_OUTPUT_NAME, key.rpartition(".")[2], re.I)
            result[key] = re.sub(r"\d+", change, value) if is_output else changed(value)
    return result


def _without_seeds_in_outputs(settings: Sequence[Settings], seeds: Sequence[int]) -> list[Settings]:
    """`--logdir logs/seed3` becomes `logs/seed{seed}`, if each run that is otherwise alike has its own seed there."""
    numbers: list[list[int]] = []

    def mask(number: re.Match[str]) -> str:
        numbers[-1].append(int(number[0][:20]))
        return "#"

    masked = []
    for one in settings:
        numbers.append([])
        masked.append(_with_output_numbers(one, mask))
    result = list(settings)
    for alike in indices(map(identity, differing(masked))).values():
        places = zip(*(numbers[index] for index in alike), strict=False)
        is_seed = [all(number == seeds[index] for number, index in zip(at, alike, strict=True)) for at in places]
        for index in alike if any(is_seed) else ():
            left = iter(is_seed)
            result[index] = _with_output_numbers(settings[index], lambda n: "{seed}" if next(left, False) else n[0])  # noqa: B023
    return result


def _without_output_folders(settings: Sequence[Settings], seeds: Sequence[int]) -> list[Settings]:
    """For runs that differ only in that and in their seed. If a seed repeats, the folders mean other experiments."""
    bare = [
        one
        | {
            key: _take_option(one[key], _FOLDER_NAME, r"[^\s\0]+", "{folder}")[0]
            for key in filter(_COMMAND.fullmatch, one)
        }
        for one in settings
    ]
    result = list(settings)
    for alike in indices(map(identity, differing(bare))).values():
        for index in alike if len({seeds[index] for index in alike}) == len(alike) > 1 else ():
            result[index] = bare[index]
    return result


def comparable(settings: Sequence[Settings], seeds: Sequence[int], runs: Sequence[RunDir]) -> list[Settings]:
    """Without what only looks like a difference: a seed in a folder's name, a package that only some runs had, a
    return that was named for one and found for another, and a secret that a run from elsewhere has left behind."""
    has_foreign = any(private.find(run.path) is None for run in runs)
    values: dict[str, set[Any]] = defaultdict(set)
    for key, value in (item for one in settings for item in one.items()):
        is_secret = isinstance(value, Hidden) and key != "environ" and not value.value.startswith("#")
        if key.startswith(("packages.", "metrics.")) or (is_secret and has_foreign):
            values[key] |= {value} - {None}
    alike = {key for key, own in values.items() if len(own) < 2}
    kept = [{key: value for key, value in one.items() if key not in alike} for one in settings]
    return _without_output_folders(_without_seeds_in_outputs(kept, seeds), seeds)


def differing(settings: Sequence[Settings]) -> list[Settings]:
    """Of each, the settings in which they differ. Hidden values are numbered, so that equal ones can be seen to be."""
    keys = [key for key in dict.fromkeys(key for one in settings for key in one) if not _INCIDENTAL.fullmatch(key)]
    shown: list[Settings] = [{} for _ in settings]
    for key in keys:
        values = [one.get(key) for one in settings]
        if any(value != values[0] for value in values) and len({_comparable(value, key) for value in values}) > 1:
            hidden = dict.fromkeys(value for value in values if isinstance(value, Hidden))
            numbers = {value: number for number, value in enumerate(hidden, 1)}
            for one, value in zip(shown, values, strict=True):
                one[key] = f"<hidden {numbers[value]}>" if isinstance(value, Hidden) else value
    return shown


def methods(settings: Sequence[Settings], tasks: Sequence[str | None]) -> list[Settings]:
    """As `differing`, without the settings of the environment and the run's length that only follow the task."""
    shown = differing(settings)
    for key in list(filter(_OF_A_TASK.fullmatch, shown[0])):
        if len({(task, _comparable(one[key])) for task, one in zip(tasks, shown, strict=True)}) == len(set(tasks)):
            for one in shown:
                del one[key]
    return shown


# Names


def _columns(settings: Sequence[Settings]) -> dict[str, list[str]]:
    """By what differs, the words that say so for each. They are empty for one that does not have it."""
    last_parts, columns = Counter(key.rpartition(".")[2] for key in settings[0]), {}
    for key in settings[0]:
        values = [one[key] for one in settings]
        if _COMMAND.fullmatch(key):
            terms = [_terms(value or "") for value in values]
            shared = set(terms[0]).intersection(*terms)
            for name in dict.fromkeys(term.partition("=")[0] for own in terms for term in own if term not in shared):
                columns[f"{key}.{name}"] = [" ".join(t for t in own if t.partition("=")[0] == name) for own in terms]
        elif key != "code" and not key.startswith("vars._"):  # such a variable is derived from others
            name = key.rpartition(".")[2] if last_parts[key.rpartition(".")[2]] == 1 else key
            name = key.removeprefix("vars.") if key.startswith("vars.") and last_parts[name] < 2 else name
            columns[key] = ["" if value is None else f"{name}={value}" for value in values]
    return columns


def _is_side_effect(key: str) -> bool:
    """Whether it seldom is what the user set out to vary."""
    return key.startswith("packages.") or bool(re.fullmatch(_OUTPUT_NAME, key.rpartition(".")[2], re.I))


def _joined(columns: Iterable[Sequence[str]], count: int) -> list[str]:
    return [" ".join(filter(None, words)) for words in zip([""] * count, *columns, strict=True)]


def descriptions(settings: Sequence[Settings]) -> list[str]:
    """Each one's settings in a line. Of a command it has only the words that the others do not all share."""
    return _joined(_columns(settings).values(), len(settings))


def _shortest(columns: Mapping[str, list[str]], rows: list[int], words: list[list[str]]) -> None:
    """Adds words to these rows, from the column that parts them best, until each stands alone."""
    parting = {key: count for key, column in columns.items() if (count := len({column[row] for row in rows})) > 1}
    if parting:
        best = min(parting, key=lambda key: (key == "command", _is_side_effect(key), -parting[key]))
        for word, own in indices(columns[best][row] for row in rows).items():
            for at in own:
                words[rows[at]].append(word)
            _shortest(columns, [rows[at] for at in own], words)


def labels(settings: Sequence[Settings], profiles: Sequence[str], versions: Sequence[str]) -> list[str]:
    """A distinct name for each: all that sets it apart, or where that is long, as little as does.

    `versions` names the code of those whose script ran in several versions, and is always shown.
    """
    count, columns = len(settings), _columns(settings)
    main = [column for key, column in columns.items() if not _is_side_effect(key)]
    chosen = _joined([*main, versions], count)
    is_bare = len(set(profiles)) > 1 and not all(chosen)
    if len(set(chosen)) < count or max(map(len, chosen)) > MAX_LABEL or is_bare:
        lines = [
            " ".join(t for key in filter(_COMMAND.fullmatch, one) for t in _terms(one[key] or "")) for one in settings
        ]
        words: list[list[str]] = [[] for _ in settings]
        for rows in indices(zip(profiles, versions, strict=True)).values():
            _shortest(columns | {"command": lines}, rows, words)
        named = profiles if len(set(profiles)) > 1 else [""] * count
        chosen = _joined([named, [" ".join(filter(None, own)) for own in words], versions], count)
    missing = " ".join(
        dict.fromkeys(word.partition("=")[0] for label in chosen for word in label.split() if "=" in word)
    )
    bare = f"no {missing}" if missing and len(missing) < MAX_LABEL else "default"
    chosen = [label or (bare if count > 1 else profile) for label, profile in zip(chosen, profiles, strict=True)]
    counts = Counter(chosen)
    return [label if counts[label] == 1 else f"{label} ({index})" for index, label in enumerate(chosen, 1)]
