"""What every layer shares: errors meant for the user, requests to stop, and `module:name` references."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class UserError(Exception):
    """Bad arguments or a bad profile. The message names the cause and the fix."""

    exit_status = 2


class RunError(UserError):
    """The request was sound, but the run or the machine could not carry it out."""

    exit_status = 1


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The nearest valid name as a question, or else the choices."""
    names = sorted(valid)
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(wrong.casefold()[:200], by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def catch_signals(numbers: Iterable[int]) -> list[int]:
    """A list that these signals are added to as they come, so that a loop can stop where it is safe."""
    caught: list[int] = []
    for number in numbers:
        signal.signal(number, lambda received, _frame: caught.append(received))
    return caught


def import_object(reference: str) -> Any:
    """The object that `module:name` refers to."""
    module_name, _, name = reference.partition(":")
    module = importlib.import_module(module_name)
    if not hasattr(module, name):
        public = (known for known in vars(module) if not known.startswith("_"))
        raise UserError(f"Module '{module_name}' has no '{name}'. {suggest(name, public)}")
    return getattr(module, name)
