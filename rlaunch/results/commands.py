"""What a script's command line says about its seed, its task and its settings."""

import re
from collections.abc import Sequence
from contextlib import suppress

from rlaunch.config.placeholders import split_command

Command = str | Sequence[str]
SEED_NAME = r"(?:\w+\.)*(?:(?:random|rng|torch|manual)[-_])?seed"
TASK_NAME = r"(?:\w+\.)*(?:(?:env|environment|task|game)(?:[-_.]?(?:id|name))?)"
# Words are joined by NUL, so that one pattern serves a list, a line, and a line that is handed to a shell.
_GAP = "\0"


def _option(name: str, value: str) -> re.Pattern[str]:
    """`--name value`, `--name=value`, or Hydra's `name=value`."""
    return re.compile(rf"""(?<![^\s\0"'])(--?{name}(?:=|[\s\0]+)|\+?{name}=)({value})(?![^\s\0"';&|])""", re.I)


def take_option(command: Command, name: str, value: str, stand_in: str) -> tuple[Command, str | None]:
    """The command with `stand_in` for the value of the first option that fits, and that value."""
    text = command if isinstance(command, str) else _GAP.join(command)
    if not (match := _option(name, value).search(text)):
        return command, None
    text = text[: match.start(2)] + stand_in + text[match.end(2) :]
    return text if isinstance(command, str) else text.split(_GAP), match[2]


def take_seed(command: Command) -> tuple[Command, int | None]:
    command, seed = take_option(command, SEED_NAME, r"\d{1,20}", "{seed}")
    return command, None if seed is None else int(seed)


def take_task(command: Command, name: str = TASK_NAME) -> tuple[Command, str | None]:
    return take_option(command, name, r"""[^-\s\0"';&|][^\s\0"';&|]*""", "{task}")


def terms(command: Command) -> list[str]:
    """The command's words for a label, with `--lr 0.1` as `lr=0.1`."""
    words = [command] if isinstance(command, str) else list(command)
    with suppress(ValueError):
        words = split_command(command) if isinstance(command, str) else words
    found: list[str] = []
    awaits_value = False
    for word in (part for whole in words for part in whole.split()):
        is_flag = re.match(r"--?[A-Za-z]", word) is not None
        if awaits_value and not is_flag:
            found[-1] += f"={word}"
        else:
            found.append(word.lstrip("-") if is_flag else word)
        awaits_value = is_flag and "=" not in word
    return found
