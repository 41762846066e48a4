"""From a profile's name and the command line's overrides to a checked `Profile`."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from yaml import MappingNode, Node, ScalarNode

from rlaunch import profiles
from rlaunch.common.errors import UserError, suggest
from rlaunch.config import agent_keys, document
from rlaunch.config.binding import Binder, fold
from rlaunch.config.checks import check_profile
from rlaunch.config.formats import starter_kit
from rlaunch.config.schema import PROFILE_VERSION, Profile, Workers
from rlaunch.machine.cores import usable_core_count
from rlaunch.machine.gpus import visible_gpus

MAX_EXTENDS = 16
SHIPPED = Path(profiles.__file__).parent


class Override(NamedTuple):
    """A value from the command line. `flag` is shown in errors."""

    key: str
    node: Node
    flag: str


# Puts settings under a profile's own: `launch.chosen.with_choices`, which has to try the environment.
Chooser = Callable[[list[Node], Sequence[Override], Callable[[str], object]], list[Node]]


def flag_overrides(flags: Mapping[str, tuple[str, Any]]) -> list[Override]:
    """From `{"--flag": (key, value)}`, leaving out the flags that were not given."""
    given = {flag: pair for flag, pair in flags.items() if pair[1] is not None and pair[1] is not False}
    return [Override(key, document.text_node(str(value), flag), flag) for flag, (key, value) in given.items()]


def parse_assignment(assignment: str, flag: str = "--set") -> Override:
    key, equals, text = assignment.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")) or key.count(".") > document.MAX_DEPTH:
        raise UserError(f"{flag} takes KEY=VALUE, such as optimizer.learning_rate=3e-4. Got '{key[:80]}'.")
    node: Node = document.text_node(text, flag)
    takes_text = fold(key.split(".")[0]) == "vars" or "environ" in key.casefold().split(".")
    takes_text |= fold(key).startswith("notify.on_") and text != "null"  # a shell command may begin with [ or {
    if not takes_text and (text[:1] in ("[", "{", '"', "'") or text in ("null", "~")):
        node = document.parse(f"value: {text}".encode(errors="replace"), flag).value[0][1]  # type: ignore[union-attr]
    elif not takes_text:
        node.style = None  # type: ignore[attr-defined]
    return Override(key, node, flag)


def available() -> dict[str, Path]:
    """Profiles by name. One under ./profiles/ hides a shipped one."""
    paths = (path for folder in (SHIPPED, Path("profiles")) for path in sorted(folder.glob("*.y*ml")))
    return {path.stem: path for path in paths}


def locate(reference: str, extending: Path | None = None) -> Path:
    path = (extending.parent if extending else Path()) / os.path.expanduser(reference)
    known = available()
    by_name = {name.casefold(): found for name, found in known.items()}
    beside = [Path(f"{path}.yaml"), Path(f"{path}.yml")]
    named = [by_name[reference.casefold()]] if reference.casefold() in by_name else []
    shipped = [SHIPPED / f"{reference}.yaml"] if named else []
    for candidate in [path, *beside, *named, *shipped] if extending else [*named, path, *beside]:
        is_itself = extending is not None and os.path.realpath(candidate) == os.path.realpath(extending)
        if os.path.exists(candidate) and not candidate.is_dir() and not is_itself:
            return candidate
    raise UserError(f"No profile or file is named '{reference}'. {suggest(reference, known)}")


def _from_starter_kit(root: MappingNode, overrides: Sequence[Override], tell: Callable[[str], object]) -> Node:
    given = [override.node for override in overrides if fold(override.key) == "workers"]
    workers = Binder().bind(Workers | None, given, ("workers",)) if given else None
    settings = starter_kit.translate(
        root, workers, usable_core_count(), len(visible_gpus(os.environ)), tell, given={fold(o.key) for o in overrides}
    )
    return document.from_value({"version": PROFILE_VERSION} | settings, root.start_mark.name)


def _with_ancestors(path: Path, overrides: Sequence[Override], tell: Callable[[str], object]) -> list[Node]:
    nodes: list[Node] = []
    for _ in range(MAX_EXTENDS + 1):
        node = document.read_mapping(path)
        if starter_kit.is_experiment(node):
            # The last node holds what the user wrote in our keys, which here may be nothing.
            return [_from_starter_kit(node, overrides, tell), *(nodes or [document.from_value({}, str(path))])]
        nodes.insert(0, node)
        keys = ((key, value) for key, value in node.value if isinstance(key, ScalarNode))
        parent = next((value for key, value in keys if fold(key.value) == "extend"), None)
        if not isinstance(parent, ScalarNode) or document.is_null(parent):
            return nodes
        try:
            path = locate(parent.value, extending=path)
        except UserError as error:
            raise UserError(f"{document.where(parent)}: extend: {error}") from None
    raise UserError(f"{path}: `extend` runs in a circle, or more than {MAX_EXTENDS} profiles deep. Break it.")


def awaits_choice(nodes: list[Node]) -> bool:
    """Whether a profile's defaults are chosen for its task. The first file that has an agent decides."""
    files = [dict(agent_keys.keys_in(node)).keys() for node in nodes]
    is_fixed = next(("version" in keys for keys in files if "agent" in keys), False)
    return not is_fixed and not any("processes" in keys for keys in files)


def as_layers(overrides: Sequence[Override]) -> list[Node]:
    return [document.nest(o.key.split("."), o.node, o.flag) for o in overrides]


def bind_unchecked(nodes: list[Node], overrides: Sequence[Override]) -> Profile:
    """Each value has its type, but they may not fit together until the chosen ones join them."""
    return Binder().bind(Profile, agent_keys.without_retired([*nodes, *as_layers(overrides)]))


def bind_profile(nodes: list[Node], overrides: Sequence[Override]) -> Profile:
    flags = as_layers(overrides)
    binder = Binder()
    profile = binder.bind(Profile, agent_keys.without_retired([*nodes, *flags]))
    check_profile(profile, binder)
    for flag in flags:
        agent_keys.refuse_ignored(flag, profile)
    return msgspec.structs.replace(profile, version=PROFILE_VERSION)


@functools.cache
def _tell_once(notice: str) -> None:
    """A sweep loads its file once for each setting."""
    print("".join(c if c.isprintable() else "?" for c in notice), file=sys.stderr)


def load_profile(
    path: Path,
    overrides: Sequence[Override] = (),
    tell: Callable[[str], object] = _tell_once,
    choose: Chooser | None = None,
) -> Profile:
    """`tell` gets the notices of a translated file, or of a change of task. By default they go to stderr."""
    nodes, given = _with_ancestors(path, overrides, tell), {fold(override.key) for override in overrides}
    nodes = choose(nodes, overrides, tell) if choose else nodes
    profile = as_written = bind_profile(nodes, overrides)
    with suppress(UserError):  # a file that names no task
        as_written = bind_profile(nodes, []) if overrides else profile
    agent_keys.refuse_ignored(nodes[-1], profile, as_written)
    for line in agent_keys.task_change_notice(as_written, profile, given) if "env.id" in given else ():
        tell(line)
    return profile


def load_outline(path: Path, overrides: Sequence[Override] = (), tell: Callable[[str], object] = _tell_once) -> Profile:
    """For a caller that cannot try the environment. The profile is checked as far as it can be without that."""
    nodes = _with_ancestors(path, overrides, lambda _: None)
    if awaits_choice(nodes) and (outline := bind_unchecked(nodes, overrides)).env and outline.agent.is_built_in:
        return outline
    return load_profile(path, overrides, tell)


def amend(profile: Profile, overrides: Sequence[Override]) -> Profile:
    return bind_profile([document.from_value(msgspec.to_builtins(profile), "--set")], overrides)
