"""From a script's programs to the profile that a person would write: names, counts, order and settings."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from rlaunch.common.errors import UserError
from rlaunch.config.formats import shell
from rlaunch.config.formats.draft import OPEN, Draft, Entry, placeholder
from rlaunch.config.formats.script.bash import Command
from rlaunch.config.formats.script.findings import Findings, Job
from rlaunch.config.formats.script.launcher import LOG, MAX_STEPS, SECRET, Setting, find_jobs
from rlaunch.config.formats.script.words import LATER, ScriptError, quote, shown

MAX_SETTINGS = 40
MAX_READY_SLEEP = 50  # a check of readiness is cut off after a minute
_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d+)?)")
_WRAPPER = re.compile(r"python[\d.]*|\w*sh|uv|run|env|sudo|xvfb-run|taskset|nice|timeout|stdbuf|poetry|[-\d].*|.* .*")
_UNLIKELY = "918273"  # begins the values that stand in for a script's own

Table = dict[str, tuple[str, ...]]  # by name, a value for each replica


@dataclass(eq=False)
class Group:
    """One process of the profile."""

    jobs: list[Job]
    entry: Entry
    name: str = ""

    @property
    def clock(self) -> float:
        return self.jobs[0].clock


def _relative(path: str) -> str:
    """From the folder where `up` will be called, if it lies there."""
    return os.path.relpath(path) if Path(path).is_relative_to(os.getcwd()) else os.path.normpath(path)


def _python_key(path: str) -> str:
    if not os.path.isabs(path := _relative(path)):
        return f"./{path}"
    return f"~/{Path(path).relative_to(Path.home())}" if Path(path).is_relative_to(Path.home()) else path


def _without_logs(pipeline: list[Command], job: Job, found: Findings, mentioned: str) -> list[Command]:
    """rlaunch logs the output itself, and reads curves from it. A file that another program names is kept."""

    def drops(target: str) -> bool:
        file = re.sub(r"""^>\(tee (-a )?["']?|["']? ?(>&2)?\)$""", "", shown(target))
        if not file.startswith("/dev/") and os.path.basename(file) in mentioned:
            return False
        if not file.startswith("/dev/"):
            found.tell("its output goes to `rlaunch logs`, and not to the file that the script names.", job.line)
        return True

    *before, last = pipeline
    if before and last.argv[0] == "tee" and all(drops(word) for word in last.argv[1:] if not word.startswith("-")):
        *before, last = before
    has_errors = any(how.startswith(("2>", "&>")) or (how == ">&" and to != "2") for how, to in last.redirects)
    kept: list[tuple[str, str]] = []
    for how, to in last.redirects:
        if how.endswith("&") and to.isdecimal():
            is_dropped = not kept
        elif "<" in how:
            is_dropped = to == "/dev/null"
        else:
            is_dropped = bool(has_errors or LOG.fullmatch(to) or re.search(r"(?i)log|^>\(tee ", shown(to))) and drops(
                to
            )
        kept += [(how, to)] * (not is_dropped)
    return [*before, last._replace(redirects=kept)]


def _shell_line(pipelines: list[list[Command]]) -> str:
    def text(command: Command, has_settings: bool) -> str:
        settings = [f"{name}={quote(value)}" for name, value in command.environ.items()] * has_settings
        redirects = [f"{how}{' ' * (not how.endswith('&'))}{quote(to)}" for how, to in command.redirects]
        return " ".join([*settings, *map(quote, command.argv), *redirects])

    # The variables of a first command that stands alone are the process's.
    texts = (" | ".join(text(it, index > 0 or len(pipe) > 1) for it in pipe) for index, pipe in enumerate(pipelines))
    return "exec " * ([*map(len, pipelines)] == [1] and pipelines[0][0].argv[0] != "printf") + " && ".join(texts)


def _environ(job: Job, found: Findings) -> tuple[dict[str, Any], list[str]]:
    """The job's variables, and `export` lines for those that only a shell can work out."""
    environ: dict[str, Any] = {}
    lines = []
    for name, value in job.environ.items():
        if value is None or not LATER.search(value):
            environ[name] = value
            if value and SECRET.search(name):
                found.notes.append(f"${name} is copied into the profile. Keep that private if it is a secret.")
        elif not re.fullmatch(r"([^$*]|\$\{\w+\})*", text := shown(value)):
            lines.append(f"export {name}={quote(value)}")
        elif text != f"${{{name}}}":
            environ[name] = text.split(":") if name.endswith("PATH") else [text]
    return environ, lines


def _entry(job: Job, found: Findings, mentioned: str) -> Entry:
    environ, exports = _environ(job, found)
    lines = [*job.prelude, *exports]
    pipelines = [_without_logs(pipeline, job, found, mentioned) for pipeline in job.pipelines]
    commands = [command for pipeline in pipelines for command in pipeline]
    if len(commands) == 1 and not (lines or job.typed_in or commands[0].redirects or LATER.search("".join(job.argv))):
        argv = list(job.argv)
        if "/" in argv[0] and argv[0].endswith(".sh") and os.path.isfile(path := os.path.join(job.cwd, argv[0])):
            with open(path, "rb") as file:
                argv[:0] = ["bash"] * (file.read(2) != b"#!")  # only a shell runs a script that has no #! line
    else:
        line = job.script or _shell_line(pipelines)
        lines += ["set -o pipefail"] * any(len(pipeline) > 1 for pipeline in pipelines)
        lines.append(shell.with_input(line, job.typed_in) if job.typed_in else line)
        argv = ["bash", "-c", "\n".join([*shell.definitions("\n".join(lines)), *lines])]
    leading = shown(job.environ.get("PATH") or "").partition("${PATH}")[0].split(":")
    on_path = (os.path.join(job.cwd, folder, "python") for folder in leading if folder)
    python = job.python or next(filter(os.path.exists, on_path), None)
    settings = {"python": python and _python_key(python), "restart": "always" * job.restarts, "main": job in found.main}
    return Entry(argv, None if job.cwd == os.getcwd() else _relative(job.cwd), environ, job.is_viewer, settings)


def _texts(entry: Entry) -> list[tuple[str, str]]:
    """All that may differ between replicas, each with a word that could name it."""
    flags = [word if word.startswith("-") else "" for word in ["", *entry.argv]]
    environ = [(name, value) for name, value in entry.environ.items() if isinstance(value, str)]
    return [*zip(flags, entry.argv, strict=False), *environ, ("folder", entry.cwd or "")]


def _by_replica(label: str, values: tuple[str, ...], table: Table | None) -> str:
    """A text that gives each replica its value. Raises LookupError if that needs `table` and there is none."""
    if len(set(values)) == 1:
        return values[0]
    if values == tuple(map(str, range(len(values)))):
        return placeholder("index")
    if table is None or not all(values):
        raise LookupError
    base = "gpu" if label == "CUDA_VISIBLE_DEVICES" else "_".join(re.findall("[a-z]+", label.lower()))[:40] or "value"
    free = (name for number in count(1) if (name := f"{base}{number if number > 1 else ''}") not in table)
    name = next((name for name, known in table.items() if known == values), None) or next(free)
    table[name] = values
    return placeholder(f"vars.{name}-{placeholder('index')}")


def _common_text(label: str, words: tuple[str, ...], table: Table | None) -> str:
    """Words that differ only in their numbers are kept around those."""
    parts = [_NUMBER.split(word) for word in words]
    if len({tuple(split[::2]) for split in parts}) == 1:
        keys = [re.search(r"([\w-]+)(=| )$", text) for text in ["", *parts[0]]]
        columns = zip(keys, zip(*parts, strict=True), strict=False)
        return "".join(_by_replica(key[1] if key else label, values, table) for key, values in columns)
    if label == "-c" or OPEN in "".join(words) or re.fullmatch(r".*\.(py|sh)|--?[a-z][^=]*", words[0]):
        raise LookupError  # these are different programs
    key = (re.match(r"[-+\w.]+=", words[0]) or [""])[0]
    key *= all(word.startswith(key) for word in words)
    return key + _by_replica(key or label, tuple(word.removeprefix(key) for word in words), table)


def _merged(entries: list[Entry], table: Table | None) -> Entry:
    first, columns = entries[0], zip(*map(_texts, entries), strict=True)
    *texts, cwd = (_common_text(column[0][0], tuple(text for _, text in column), table) for column in columns)
    names = [name for name, value in first.environ.items() if isinstance(value, str)]
    environ = first.environ | dict(zip(names, texts[len(first.argv) :], strict=True))
    settings = {"count": len(entries), **first.settings}
    return Entry(texts[: len(first.argv)], cwd or None, environ, first.is_viewer, settings)


def _groups(found: Findings) -> tuple[list[Group], Table]:
    """Programs that differ only by counting up from 0 are replicas, and so are those of one line in a loop."""
    words = (word for job in found.jobs for pipeline in job.pipelines for word in pipeline[0].argv)
    mentioned = " ".join([*words, *(job.script or "" for job in found.jobs)])
    groups = {job: Group([job], _entry(job, found, mentioned)) for job in found.jobs}
    awaited, table = {job.needs for job in found.jobs}, Table()
    for by_line in (False, True):
        similar = defaultdict(list)
        for job, group in groups.items():
            entry, window = group.entry, job.place.window.name if job.place else None
            fixed = {name: isinstance(value, str) or value for name, value in entry.environ.items()}
            kind = str((entry.argv[0], len(entry.argv), fixed, entry.settings, job.line if by_line else None))
            if len(group.jobs) == 1:
                similar[kind, job.needs, _NUMBER.sub("", str(window if by_line else _texts(entry)))].append(job)
        for jobs in similar.values():
            if len(jobs) > 1 and all(needs.isdisjoint(jobs) or needs.issuperset(jobs) for needs in awaited):
                with suppress(LookupError):
                    trial = dict(table) if by_line else None
                    groups |= dict.fromkeys(jobs, Group(jobs, _merged([groups[job].entry for job in jobs], trial)))
                    table = trial or table
    return list(dict.fromkeys(groups.values())), table


def _names(job: Job, has_several_sessions: bool) -> Iterator[str]:
    """The best first: what the script calls its pane, the program's role, and then its file."""
    if job.place:
        yield from (job.place.pane.title or "", job.place.window.name or "")
    words = job.argv or ["watch" if job.is_viewer else "wait" if "sleep" in (job.script or "") else "script"]
    pairs = list(pairwise(part for word in words for part in word.split("=", 1)))
    yield from (value for flag, value in pairs if re.fullmatch(r"--?(job[-_]?name|job|role)", flag))
    files = [index for index, word in enumerate(words) if word.endswith((".py", ".sh"))]
    programs = [index for index, word in enumerate(words) if not _WRAPPER.fullmatch(os.path.basename(word))]
    at = [*files, *programs, 0][0]
    stem = re.sub(r"^(run|start|launch)[-_]|\.(py|sh)$", "", os.path.basename(words[at])).rpartition(".")[2]
    yield "write-file" if stem == "printf" else stem
    yield from (value for flag, value in pairs if re.fullmatch(r"--?(run[-_]?)?(mode|type)", flag))
    yield from [job.place.session.name] if job.place and has_several_sessions else ()
    yield from (word.lstrip("-") for word in words[at + 1 : at + 2])


def _name(groups: list[Group]) -> None:
    """Each takes the best name that no other could have."""

    def tidy(name: str, group: Group) -> str:
        name = re.sub(r"[^a-z0-9_]+", "-", re.sub(f"{OPEN}.*?}}", "", shown(name).lower())).strip("-_")[:40]
        return re.sub(r"([-_]?(seed)?\d+)+$", "", name) if len(group.jobs) > 1 else name

    sessions = {job.place.session for group in groups for job in group.jobs if job.place}
    choices = {it: [tidy(name, it) for name in _names(it.jobs[0], len(sessions) > 1)] for it in groups}
    uses, taken = Counter(name for names in choices.values() for name in set(names)), {"folders", "overview"}
    for group, names in choices.items():
        valid = [name for name in names if re.match("[a-z]", name)] or ["process"]
        base = next((name for name in valid if uses[name] == 1), valid[0])
        base = re.sub(r"-(\d+)$", r"_\1", base)  # or it could be taken for a replica
        group.name = next(name for number in count(1) if (name := f"{base}{number if number > 1 else ''}") not in taken)
        taken.add(group.name)


def _order(groups: list[Group]) -> dict[Group, set[Group]]:
    """What the script waits for must end first. Returns all that ends before each."""
    group_of = {job: group for group in groups for job in group.jobs}
    before: dict[Group, set[Group]] = {}
    for group in groups:
        needed = {group_of[job] for job in group.jobs[0].needs}
        implied = set().union(*(before[it] for it in needed))
        before[group] = needed | implied
        group.entry.settings["after"] = [it.name for it in sorted(needed - implied, key=groups.index)]
        for step in needed:
            step.entry.settings["ready"] = {"exit": True}
    return before


def _keep_sleeps(groups: list[Group], before: dict[Group, set[Group]], found: Findings) -> None:
    """What started before a sleep is ready after it. Where that cannot be said, the later process sleeps itself."""
    steps, spans = set().union(*before.values()), set()
    for group in groups:
        earlier = [it for it in groups if it.clock < group.clock and it not in before[group]]
        newest = max((it.clock for it in earlier), default=None)
        latest = [it for it in earlier if it.clock == newest]
        latest = [it for it in latest if not it.entry.is_viewer] or latest
        start = max((job.clock for it in latest for job in it.jobs if job.clock < group.clock), default=0)
        can_wait = all(it not in steps and before[it] <= before[group] for it in latest)
        if latest and can_wait and group.clock - start <= MAX_READY_SLEEP:
            group.entry.settings["after"] += [it.name for it in latest]
            for it in latest:
                it.entry.settings["ready"] = {"command": f"sleep {group.clock - start:g}"}
            found.notes.append("A `sleep` is kept as `after` and `ready`. A `ready.port` or `ready.output` is surer.")
        elif (start := max((it.clock for it in before[group]), default=min(it.clock for it in groups))) < group.clock:
            group.entry.argv[:0] = ["sh", "-c", f'sleep {group.clock - start:g} && exec "$@"', "sh"]
        spans.add((start, group.clock))
    kept = {line for line, clock in found.sleeps if any(start < clock <= end for start, end in spans)}
    for line in {line for line, _ in found.sleeps} - kept:
        found.tell(f"`{line.text}` is left out: it parts no two processes, and replicas start together.", line)


def _draft(path: Path, found: Findings) -> Draft:
    draft, (groups, table) = Draft(path), _groups(found)
    draft.settings["vars"] = {f"{name}-{i}": value for name, values in table.items() for i, value in enumerate(values)}
    draft.uses_path = True
    _name(groups)
    _keep_sleeps(groups, _order(groups), found)
    if folders := list(dict.fromkeys(map(_relative, found.folders))):
        draft.add("folders", Entry(["mkdir", "-p", *folders], None, {}, settings={"ready": {"exit": True}}))
    for group in groups:
        settings = group.entry.settings
        settings["after"] = settings["after"] or ["folders"] * bool(folders)
        settings["independent"] = len(found.jobs) > 1 and not (
            group.jobs[0].is_strict and "exit" in settings.get("ready", ())
        )
        draft.add(group.name, group.entry)
    return draft


def _can_vary(profile: dict[str, Any], mark: str) -> bool:
    """Whether `mark` is in an argument or a count, and nowhere that a placeholder cannot or should not be."""
    processes = profile["processes"]
    fixed = [profile.get("vars"), profile.get("python"), *processes]
    for process in processes.values():
        programs = [word for word in process["command"] if word.endswith((".py", ".sh"))]
        fixed += [process["command"][0], programs, process.get("python"), process.get("ready")]
    return mark not in str(fixed) and mark in str([(it["command"], it.get("count")) for it in processes.values()])


def _with_settings(
    profile: dict[str, Any], found: Findings, profile_with: Callable[[dict[str, str]], dict[str, Any]]
) -> dict[str, Any]:
    """A variable of the script becomes a setting if another value changes the profile by just that value."""
    original, counts = json.dumps(profile), {str(it.get("count")) for it in profile["processes"].values()}
    once = {name: values[0] for name, values in found.assigned.items() if len(values) == 1 and not SECRET.search(name)}
    plain = [name for name, value in once.items() if re.fullmatch(r"[\w.][\w.:/,+-]*", value)]
    marks, keys = dict[str, str](), dict[str, str]()  # by variable
    spare_count = next((str(n) for n in range(101, 131) if str(n) not in original + _UNLIKELY), _UNLIKELY)
    for number, name in enumerate(plain[:MAX_SETTINGS]):
        is_count = once[name] in counts and spare_count not in marks.values()
        trial = marks | {name: spare_count if is_count else f"{_UNLIKELY}{40 + number}"}
        with suppress(ScriptError, UserError):
            restored = changed = json.dumps(candidate := profile_with(trial))
            for variable, mark in trial.items():
                restored = restored.replace(mark, once[variable])
            key = f"vars.{name.lower().strip('_')}"
            if f'"count": {trial[name]}' in changed:
                key = "workers"
            elif key == "vars.seed" and re.fullmatch(r"0|[1-9]\d{0,8}", once[name]) and "{seed}" not in original:
                key = "seed"
            if restored == original and _can_vary(candidate, trial[name]) and key not in (*keys.values(), "vars.brace"):
                marks, keys[name], profile = trial, key, candidate
    text = json.dumps(profile)
    for name, mark in marks.items():
        text = text.replace(f'"count": {mark}', f'"count": "{mark}"').replace(mark, f"{{{keys[name]}}}")
    profile = json.loads(text)
    values = {key: once[name] for name, key in keys.items()}
    numbers = {key: int(values.pop(key)) for key in ("workers", "seed") if key in values}
    variables = {key.removeprefix("vars."): value for key, value in values.items()} | profile.pop("vars", {})
    processes = profile.pop("processes")
    return profile | numbers | ({"vars": variables} if variables else {}) | {"processes": processes}


def _best_reading(path: Path, arguments: list[str]) -> tuple[Setting, Findings]:
    """A script may expect to be called inside tmux, or a tmux.conf that counts windows and panes from 1."""
    readings = []
    for setting in (Setting(), Setting(1, 1), Setting(1, 0), Setting(0, 1), Setting(is_inside=True)):
        readings.append((setting, found := find_jobs(path, arguments, setting, Findings({}, MAX_STEPS))))
        if found.jobs and not found.strangers:
            break
    return min(readings, key=lambda reading: (not reading[1].jobs, len(reading[1].strangers)))


def read(path: Path, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The profile, and each way in which it differs from the script."""
    try:
        setting, found = _best_reading(path, arguments)
    except ScriptError as error:
        raise UserError(shown(str(error))) from None
    if not found.jobs:
        said = " ".join("".join(found.printed).strip().splitlines()[-3:])[:300]
        first = f"{path} starts no program" + (f", and ends by printing: {said}" if said else ".")
        hint = f"If it needs arguments, give them after `--`: rlaunch import {path} -- ARGS"
        raise UserError("\n".join([first, *list(dict.fromkeys(found.notes))[:5], hint]))
    steps = MAX_STEPS - found.steps_left

    def profile_with(overrides: dict[str, str]) -> dict[str, Any]:
        return _draft(path, find_jobs(path, arguments, setting, Findings(overrides, 2 * steps + 2000))).profile()

    draft = _draft(path, found)
    profile = draft.profile()
    profile = _with_settings(profile, found, profile_with) if len(found.jobs) <= 100 and steps < 5000 else profile
    for name, stands_for in {"{run_name}": "the date", "{seed}": "a random number"}.items():
        if OPEN + name[1:] in json.dumps([vars(it) for it in draft.entries.values()], ensure_ascii=False):
            found.notes.append(f"{name} stands for {stands_for} that the script would take.")
    for process in profile["processes"].values():
        if all(re.fullmatch(r"[\w@%+=:,./{}-]+", word, re.ASCII) for word in process["command"]):
            process["command"] = " ".join(process["command"])
    return profile, [*found.report(), *draft.differences]
