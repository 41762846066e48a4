"""A command line as a profile, for `rlaunch run` and `rlaunch sweep -- COMMAND`."""

import os
import re
from collections.abc import Sequence

from rlaunch.common.errors import UserError
from rlaunch.config import document
from rlaunch.config.load import Override, bind_profile
from rlaunch.config.schema import Profile
from rlaunch.runs.home import tidy_name

PROCESS = "main"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def command_name(argv: Sequence[str]) -> str:
    """What its runs are named after: the script or module if there is one, or else the program."""
    words = [word for word in argv if not _ASSIGNMENT.fullmatch(word)] or ["run"]
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    if os.path.basename(words[0]).startswith("python") and words[1:2] == ["-m"] and words[2:]:
        return tidy_name(words[2])
    return tidy_name(os.path.splitext(os.path.basename(script.split()[-1] if script.strip() else ""))[0])


def command_profile(argv: Sequence[str], overrides: Sequence[Override] = (), metric: str | None = None) -> Profile:
    """Leading `NAME=value` words set variables, as in a shell. A leading `script.py` is run by Python."""
    words, environ = list(argv), {}
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        environ[match[1]] = match[2]
        del words[0]
    if not words:
        raise UserError("Give the command after `--`, such as: rlaunch run -- python ppo.py --seed 1")
    if words[0].endswith(".py") and os.path.isfile(words[0]) and not ("/" in words[0] and os.access(words[0], os.X_OK)):
        words.insert(0, "python")
    settings = {"environ": environ, "processes": {PROCESS: {"command": words}}}
    layers = [settings, *([{"metrics": {"tag": metric}}] if metric else [])]
    return bind_profile([document.from_value(layer, "-- COMMAND") for layer in layers], overrides)
