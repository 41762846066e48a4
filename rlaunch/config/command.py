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
_LAUNCHERS = ("torch.distributed", "accelerate.", "deepspeed", "mpi4py", "cProfile", "pdb")  # these run another
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def subject_of(argv: Sequence[str]) -> str:
    """What a command runs: its script or module if it has one, or else its program."""
    words = [part for word in argv for part in word.split() if not _ASSIGNMENT.fullmatch(part)] or ["run"]
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith((".py", ".sh")):
            return os.path.basename(word)
        if before == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word) and not word.startswith(_LAUNCHERS):
            return word
    return os.path.basename(words[0])


def command_name(argv: Sequence[str]) -> str:
    """What its runs are named after."""
    return tidy_name(re.sub(r"\.(py|sh)$", "", subject_of(argv)))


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
