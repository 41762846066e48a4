"""The rules of a profile that span several keys."""

import graphlib
import re
import shlex

from rlaunch.algos.checks import problems
from rlaunch.common.errors import suggest
from rlaunch.config import placeholders
from rlaunch.config.binding import Binder, Key
from rlaunch.config.schema import BUILT_IN_KEYS, PROFILE_VERSION, SCRIPT_KEYS, Environ, Profile
from rlaunch.envs.families import can_recenter

_SHELL_OPERATORS = {"|", "||", "&&", "&", ">", ">>", "<", "2>&1", "2>", "&>"}
_TYPOGRAPHY = re.compile(r"[\s=]([\u2018\u201c]|[\u2013\u2014](?=\w))")
_NEEDED_KEYS = {"steps": "`steps` or --steps", "env_id": "`env.id` or -e"}


def check_profile(profile: Profile, binder: Binder) -> None:
    if profile.version > PROFILE_VERSION:
        binder.refuse(("version",), f"this rlaunch reads profiles up to version {PROFILE_VERSION}. Upgrade it.")
    if profile.built_in and profile.env is None:
        binder.refuse((), "add `env: {id: ...}` to train a built-in agent, or `processes:` for your scripts.")
    defaults = Profile()
    for key in SCRIPT_KEYS if profile.built_in else BUILT_IN_KEYS:
        if getattr(profile, key) != getattr(defaults, key):
            owner = "profiles with `processes`" if profile.built_in else "the built-in agents"
            binder.refuse((key,), f"applies only to {owner}. Remove it.")
    if profile.built_in:
        _check_training(profile, binder)
    if profile.metrics and (problem := profile.metrics.problem()):
        binder.refuse(("metrics", problem[0]), problem[1])
    _check_slurm_options(profile, binder)
    _check_environ(profile.environ, binder, ("environ",))
    for name in profile.processes:
        _check_command(profile, name, binder)
    ports = ["ps"] if profile.built_in else placeholders.port_names(profile)
    for name in profile.processes:
        _check_links(profile, name, binder, [*ports, *profile.ports])
    for name, number in profile.ports.items():
        if profile.built_in and name not in ("ps", "tb"):
            binder.refuse(("ports", name), f"no process has this port. {suggest(name, ['ps', 'tb'])}")
        if list(profile.ports.values()).count(number) > 1:
            binder.refuse(("ports", name), f"{number} is given twice. Give each name its own port.")
    try:
        graphlib.TopologicalSorter({name: p.after for name, p in profile.processes.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        binder.refuse(("processes", cycle[0], "after"), f"{' -> '.join(cycle)} is a circle. Break it.")
    if profile.processes and all(p.optional or p.count == 0 for p in profile.processes.values()):
        binder.refuse(("processes",), "at least one process must run and not be optional.")


def _check_training(profile: Profile, binder: Binder) -> None:
    env = profile.training_env
    if env.augment == "recenter" and not can_recenter(env):
        binder.refuse(("env", "augment"), f"'recenter' finds fruitbot's robot, and {env.id} has none. Choose another.")
    levels, holdout = env.procgen, profile.holdout
    if holdout.episodes and levels.overlaps(holdout.start_level, holdout.num_levels):
        first_free = levels.start_level + levels.num_levels
        binder.refuse(("holdout", "start_level"), f"these levels are trained on. Start at {first_free} or later.")
    if not profile.agent.parent_is_unknown:  # `up` checks again once it knows the class's parent
        for key, message in problems(profile):
            binder.refuse(tuple(key.split(".")), message)


def _check_slurm_options(profile: Profile, binder: Binder) -> None:
    for option in profile.slurm.options:
        try:
            is_option = shlex.split(option)[0].startswith("-")
        except (ValueError, IndexError):
            is_option = False
        if not is_option:
            binder.refuse(("slurm", "options"), f"'{option}' is no option of sbatch. Write it like --qos=high.")


def _check_environ(environ: Environ, binder: Binder, key: Key) -> None:
    for name in environ:
        if not name or "=" in name or "\0" in name:
            binder.refuse(key, "a variable's name cannot be empty or hold '='. Write `NAME: value`.")


def _check_command(profile: Profile, name: str, binder: Binder) -> None:
    process = profile.processes[name]
    key: Key = ("processes", name)
    if not re.fullmatch(placeholders.NAME, name) or name.startswith("_") or name == "overview":
        binder.refuse(key, "name a process with letters, digits, '-' and '_', a letter first; not 'overview'.")
    _check_environ(process.environ, binder, (*key, "environ"))
    key = (*key, "command")
    try:
        words = placeholders.split_command(process.command)
    except ValueError as error:
        binder.refuse(key, f"{str(error).lower()}. Close the quote, or write the command as a list.")
    if not words or not words[0]:
        binder.refuse(key, "is empty. Give the program to run.")
    if isinstance(process.command, str) and (operators := _SHELL_OPERATORS.intersection(words)):
        binder.refuse(
            key,
            f"no shell runs a command, so '{min(operators)}' would be a plain argument. "
            'Write [sh, -c, "..."] for a shell, or a list to pass it on as text.',
        )
    if isinstance(process.command, str) and (pasted := _TYPOGRAPHY.search(process.command)):
        binder.refuse(key, f"{pasted[1]} was pasted for a plain quote or dash. Retype it, or write a list to keep it.")
    if re.match(r"\w+=", words[0]):
        binder.refuse(key, f"set {words[0].partition('=')[0]} under `environ`, not before the command.")
    for used in placeholders.used_by(profile, process):
        if used.startswith("vars.") and used[5:] not in profile.vars:
            binder.refuse(key, f"{{{used}}} is not under `vars`. {suggest(used[5:], profile.vars)}")
        if used.startswith("host.") and placeholders.host_process(profile, used[5:]) is None:
            binder.refuse(key, f"{{{used}}} names no process. {suggest(used[5:], profile.processes)}")
        if used in _NEEDED_KEYS and (profile.steps if used == "steps" else profile.env) is None:
            binder.refuse(key, f"{{{used}}} has no value. Set {_NEEDED_KEYS[used]}.")


def _check_links(profile: Profile, name: str, binder: Binder, ports: list[str]) -> None:
    process, key = profile.processes[name], ("processes", name)
    for other in process.after:
        if other not in profile.processes:
            binder.refuse((*key, "after"), f"no process is named '{other}'. {suggest(other, profile.processes)}")
    port = placeholders.fill(process.ready.port, {"index": "0"}) if process.ready and process.ready.port else None
    if port and port not in ports and not (port.isdecimal() and 0 < int(port[:6]) < 65536):
        binder.refuse((*key, "ready", "port"), f"nothing uses {{port.{port}}}. {suggest(port, ports)}")
    if process.stall_timeout and profile.metrics is None:
        binder.refuse((*key, "stall_timeout"), "needs `metrics: {tag: ...}`, which is how progress is seen.")
