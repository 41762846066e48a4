"""Errors that are meant for the user."""

import difflib
from collections.abc import Iterable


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
