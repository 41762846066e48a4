"""Building blocks of the profile schema. No torch here: the command line checks settings too."""

import re
from typing import Annotated

from msgspec import Meta, Struct

# The upper bounds also refuse infinity.
Size = Annotated[int, Meta(ge=1, le=1_000_000)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e12)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
# In seconds. A profile may also write 90m, 8h, 2d or 1:30:00.
Duration = Annotated[float, Meta(gt=0, le=1e12, title="duration")]


def seconds_in(text: str) -> float | None:
    """None unless `text` has a unit, or is hours, minutes and seconds."""
    text = text.strip().casefold()
    if match := re.fullmatch(r"(\d{1,9}):([0-5]\d):([0-5]\d)", text):
        return 3600.0 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    part = r"(\d{1,12}(?:\.\d{1,9})?) ?(s|m|min|h|d|w) ?"
    if re.fullmatch(f"(?:{part}){{1,5}}", text):
        units = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
        return sum(float(number) * units[unit[0]] for number, unit in re.findall(part, text))
    return None


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A mapping in a profile."""
