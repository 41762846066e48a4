"""A checkpoint from elsewhere may name any module and function. This lets through only what playing needs.

That is an agent, environment or wrapper class, a registered id, or code in the user's own folder.
"""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlaunch.algos.agent import Agent
from rlaunch.algos.settings import AgentSettings
from rlaunch.common.errors import UserError
from rlaunch.envs.families import Family, find_family
from rlaunch.envs.settings import EnvSettings
from rlaunch.runs.rundir import RunDir

_FRAMEWORK = re.compile(r"(?i)(gym|gymnasium|rlaunch)(?![\w.-])")
# Text with none of / : . ( is no path, module, address or expression.
_PLAIN_WORDS = re.compile(r"[\w -]*")
_WRITES_FILES = ("RecordVideo", "Monitor")


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"}.intersection(path.parts))


def _builds_on_gymnasium(package: str) -> bool:
    if _FRAMEWORK.match(package):
        return True
    try:
        required = importlib.metadata.requires(package) or []
    except importlib.metadata.PackageNotFoundError:  # it is installed under another name, which is slow to find
        names = importlib.metadata.packages_distributions().get(package, [])
        required = [line for name in names for line in importlib.metadata.requires(name) or []]
    return any(map(_FRAMEWORK.match, required))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for inner in value.items() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _environment_classes() -> tuple[type, ...]:
    return tuple(sys.modules[name].Env for name in ("gymnasium", "gym") if name in sys.modules)


class CodeCheck:
    def __init__(self, run: RunDir, way_out: str) -> None:
        self._run, self._way_out = run.path.resolve(), way_out

    def _refusal(self, action: str) -> UserError:
        return UserError(f"This checkpoint was not made here, and would {action}. If you trust it, {self._way_out}.")

    def _came_with_a_run(self, path: Path) -> bool:
        folders = map(RunDir, (path, *path.parents))
        return any(f.path == self._run or (f.manifest_file.path.exists() and f.profile.path.exists()) for f in folders)

    def _is_own(self, thing: object) -> bool:
        """Whether it is defined in the user's folder. What their module merely imports is not."""
        module = inspect.getmodule(thing)
        if module is None or not getattr(module, "__file__", None):
            return False
        path, package = Path(str(module.__file__)).resolve(), module.__name__.partition(".")[0]
        is_library = package == "rlaunch" or package in sys.stdlib_module_names or _is_installed(path)
        return not is_library and path.is_relative_to(Path.cwd().resolve()) and not self._came_with_a_run(path)

    def _import(self, name: str) -> Any:
        """Importing runs code too, so each package on the way is found and judged before it is imported."""
        steps = name.split(".")
        if not all(step.isidentifier() and step != "__main__" for step in steps) or steps[0] in sys.stdlib_module_names:
            raise self._refusal(f"import {name!r}, which holds no agent or environment")
        for depth in range(1, len(steps) + 1):
            try:
                spec = importlib.util.find_spec(".".join(steps[:depth]))
            except ModuleNotFoundError:  # its parent is no package
                spec = None
            if spec is None:
                raise UserError(f"No module named '{name}'. Work in the folder that holds it, or install it.")
            for place in [spec.origin] if spec.origin else spec.submodule_search_locations or []:
                path = Path(os.path.realpath(place))
                if self._came_with_a_run(path):
                    raise self._refusal(f"import {name!r}, which lies in a run's folder")
                if depth == 1 and _is_installed(path) and not _builds_on_gymnasium(steps[0]):
                    raise self._refusal(f"import {name!r}, whose package does not depend on Gymnasium")
        return importlib.import_module(name)

    def _find(self, reference: str) -> Any:
        module, _, name = reference.partition(":")
        return getattr(self._import(module), name, None)

    def _keywords(self, reference: str, keywords: dict[str, Any]) -> None:
        if (text := next((t for t in _texts(keywords) if not _PLAIN_WORDS.fullmatch(t)), None)) is not None:
            raise self._refusal(f"pass {text[:80]!r}, which may name a file or code, to {reference!r}")

    def _call(self, reference: str, thing: object, bases: tuple[type, ...], keywords: dict[str, Any]) -> None:
        if self._is_own(thing):
            return
        if not (isinstance(thing, type) and issubclass(thing, bases)):
            raise self._refusal(f"call {reference!r}, which is neither in your folder nor a class of the right kind")
        if any(base.__name__ in _WRITES_FILES for base in thing.__mro__):
            raise self._refusal(f"write files through {reference!r}")
        self._keywords(reference, keywords)

    def _environment(self, name: str, options: dict[str, Any]) -> None:
        if ":" in name:
            from rlaunch.envs.gym import named_factory  # a family of the user's own may come without Gymnasium

            self._import(name.rpartition(":")[0])
            if (factory := named_factory(name)) is not None:
                self._call(name, factory, _environment_classes(), options)
                return
        self._keywords(name, options)

    def check(self, agent: AgentSettings, env: EnvSettings, user_chose_id: bool) -> None:
        if not env.id.isprintable():
            raise self._refusal(f"play {env.id[:80]!r}, which is no id")
        if ":" in agent.name:
            self._call(agent.name, self._find(agent.name), (Agent,), agent.options)
        if env.family and not isinstance(self._find(env.family), Family):
            raise self._refusal(f"use {env.family!r}, which is no family of environments")
        if env.options or not user_chose_id:
            self._environment(find_family(env)[1], env.options)
        for reference, keywords in env.wrapper_calls():
            wrapper = self._find(reference)
            self._call(reference, wrapper, _environment_classes(), keywords)
