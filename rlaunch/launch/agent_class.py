"""Which algorithm a user's agent class trains as. The class imports torch, so the run's interpreter is asked."""

import functools
import os
import subprocess
from collections.abc import Mapping

from msgspec.structs import replace

from rlaunch.algos.algorithms import ALGORITHMS, DEFAULT, is_unsettled
from rlaunch.common.errors import UserError
from rlaunch.config import placeholders
from rlaunch.config.load import amend
from rlaunch.config.schema import Profile
from rlaunch.launch.agent_packages import require_agent_packages
from rlaunch.machine.conda import with_conda
from rlaunch.machine.python import activated, choose_python, module_argv

ANSWER_MARK = "rlaunch-parent:"
IMPORT_SECONDS = 300
ERROR_LINES = 12


@functools.cache
def _ask(name: str, python: str, folder: str, environ: tuple[tuple[str, str], ...]) -> str:
    argv = module_argv(python, "rlaunch.train.agent_parent", name, ANSWER_MARK)
    way_out = "If it can only be imported where the run trains, name its parent with --set agent.trains_as=NAME."
    try:
        done = subprocess.run(
            argv, cwd=folder, env=dict(environ), stdin=subprocess.DEVNULL, capture_output=True, text=True,
            errors="replace", timeout=IMPORT_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"agent.name: '{name}' could not be imported: {error}. {way_out}") from None
    answer = done.stdout.rpartition(ANSWER_MARK)[2].partition("\n")[0]
    if answer in ALGORITHMS:
        return answer
    lines = done.stderr.strip().splitlines()[-ERROR_LINES:] or [f"Python exited with status {done.returncode}."]
    if done.returncode == UserError.exit_status and lines[-1].startswith("error: "):
        raise UserError(lines[-1].removeprefix("error: "))
    raise UserError("\n".join([f"agent.name: '{name}' could not be imported by {python}:", *lines, way_out]))


def with_parent(profile: Profile, caller: Mapping[str, str], cwd: str) -> Profile:
    """The profile with `agent.trains_as` filled in and checked. This imports the user's module, if it names one."""
    if not profile.built_in or not is_unsettled(profile.agent):
        return profile
    python = choose_python(profile.python, caller)
    # Placeholders have no values before the run is planned, so settings that use them are left out.
    known = {name: value for name, value in profile.environ.items() if not placeholders.has_placeholder(value)}
    environ = activated(python, placeholders.overlay(with_conda(python, caller), known, {}))
    require_agent_packages(replace(profile, python=python), environ)  # or the import would name only the first
    folder = os.path.join(cwd, os.path.expanduser(profile.cwd or "."))
    parent = _ask(profile.agent.name, python, folder if os.path.isdir(folder) else cwd, tuple(environ.items()))
    return amend(replace(profile, agent=replace(profile.agent, trains_as=parent)), [])


def dry_run_notices(profile: Profile) -> list[str]:
    if not profile.built_in or not is_unsettled(profile.agent):
        return []
    return [
        f"A dry run does not import {profile.agent.name}, so this is the plan of the {DEFAULT} loop. "
        "For a subclass of another algorithm, add --set agent.trains_as=NAME, such as ppo."
    ]
