"""Which algorithm a user's agent class trains as. The class imports torch, so the run's interpreter is asked."""

import functools
import os
from collections.abc import Mapping

from msgspec.structs import replace

from rlaunch.algos.algorithms import DEFAULT
from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.load import amend
from rlaunch.config.schema import Profile
from rlaunch.launch.agent_packages import require_agent_packages
from rlaunch.machine.conda import with_conda
from rlaunch.machine.python import NoAnswerError, activated, ask, choose_python

IMPORT_SECONDS = 300


@functools.cache
def _parent_of(name: str, python: str, folder: str, environ: tuple[tuple[str, str], ...]) -> str:
    try:
        function = "rlaunch.train.agent_parent:parent_of"
        return ask(python, function, name, environ=dict(environ), cwd=folder, timeout=IMPORT_SECONDS)
    except NoAnswerError as error:
        way_out = "If it can only be imported where the run trains, name its parent with --set agent.trains_as=NAME."
        lines = [f"agent.name: '{name}' could not be imported by {python}:", *error.lines, way_out]
        raise UserError("\n".join(lines)) from None


def where_it_trains(
    profile: Profile, caller: Mapping[str, str], cwd: str
) -> tuple[str, str, tuple[tuple[str, str], ...]]:
    """The interpreter, folder and variables with which to import what a profile names."""
    python = choose_python(profile.python, caller, cwd)
    # Placeholders have no values before the run is planned, so settings that use them are left out.
    known = {name: value for name, value in profile.environ.items() if not placeholders.has_placeholder(value)}
    environ = activated(python, placeholders.overlay(with_conda(python, caller), known, {}))
    require_agent_packages(replace(profile, python=python), environ)  # or the import would name only the first
    folder = os.path.join(cwd, os.path.expanduser(profile.cwd or "."))
    return python, folder if os.path.isdir(folder) else cwd, tuple(environ.items())


def with_parent(profile: Profile, caller: Mapping[str, str], cwd: str) -> Profile:
    """The profile with `agent.trains_as` filled in and checked. This imports the user's module, if it names one."""
    if not profile.built_in or not profile.agent.parent_is_unknown:
        return profile
    parent = _parent_of(profile.agent.name, *where_it_trains(profile, caller, cwd))
    return amend(replace(profile, agent=replace(profile.agent, trains_as=parent)), [])


def dry_run_notices(profile: Profile) -> list[str]:
    if not profile.built_in or not profile.agent.parent_is_unknown:
        return []
    return [
        f"A dry run does not import {profile.agent.name}, so this is the plan of the {DEFAULT} loop. "
        "For a subclass of another algorithm, add --set agent.trains_as=NAME, such as ppo."
    ]
