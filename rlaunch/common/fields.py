"""Building blocks of the profile schema. No torch here: the command line checks settings too."""

from typing import Annotated

from msgspec import Meta, Struct

# The upper bounds also refuse infinity.
Size = Annotated[int, Meta(ge=1, le=1_000_000)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e12)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A mapping in a profile."""
