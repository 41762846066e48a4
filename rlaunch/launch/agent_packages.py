"""Whether a run's interpreter has the packages that its agent and environment need. A light install has none."""

import shlex
from collections.abc import Mapping

from rlaunch.common.errors import UserError
from rlaunch.config.schema import Profile
from rlaunch.envs.families import family_to_plan_for, install_command
from rlaunch.envs.settings import EnvSettings
from rlaunch.machine.python import ask

# By module, the package that brings it.
AGENT_PACKAGES = {
    "torch": "torch", "numpy": "numpy", "PIL": "pillow", "zmq": "pyzmq", "msgspec": "msgspec",
    "tensorboard": "tensorboard",
}  # fmt: skip


def needed_modules(env: EnvSettings) -> list[str]:
    return list(dict.fromkeys([*AGENT_PACKAGES, *family_to_plan_for(env).packages]))


def require_modules(user: str, python: str, environ: Mapping[str, str], modules: list[str], extra: str | None) -> None:
    """Names all that is missing at once, and imports none of it. `extra` is the one of rlaunch that brings it."""
    if missing := ask(python, "rlaunch.scripts.interpreter:missing", *modules, environ=environ):
        packages = [AGENT_PACKAGES.get(module, module.replace("_", "-")) for module in missing]
        command = install_command(extra, python) if extra else shlex.join([python, "-m", "pip", "install", *packages])
        raise UserError(
            f"{user} needs {', '.join(packages)}, which {python} lacks. Choose another --python, or run: {command}"
        )


def require_agent_packages(profile: Profile, environ: Mapping[str, str]) -> None:
    if profile.built_in:
        env, python = profile.training_env, str(profile.python)
        require_modules(f"Training on {env.id}", python, environ, needed_modules(env), family_to_plan_for(env).extra)
