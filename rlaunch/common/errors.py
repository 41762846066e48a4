"""Errors that are meant for the user."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad arguments or a bad profile. The message names the cause and the fix."""

    exit_status = 2


class RunError(UserError):
    """The request was sound, but the run or the machine could not carry it out."""

    exit_status = 1


class TryLater(RunError):
    """No answer, or a refusal that passes. Nothing is lost by asking again later."""


def some(names: list[str], most: int = 10) -> str:
    """A list that stays readable however long it is."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The nearest valid name as a question, or else the choices."""
    names = sorted(valid)
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(wrong.casefold()[:200], by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    if not names:
        return "There are none."
    if len(names) > 30:
        nearest = difflib.get_close_matches(wrong.casefold()[:200], by_folded, n=5, cutoff=0)
        return f"The nearest of {len(names):,} are: {', '.join(by_folded[name] for name in nearest)}."
    return f"Choose from: {', '.join(names)}."
