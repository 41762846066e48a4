"""`Progress` as it is stored. JSON has no NaN or infinity, so such a return is null, with its name beside it."""

import math
from pathlib import Path
from typing import Literal

from msgspec.structs import astuple, replace

from rlaunch.runs.files import Record
from rlaunch.runs.records import Progress

NonFinite = Literal["nan", "inf", "-inf"]


def non_finite_name(value: float | None) -> NonFinite | None:
    if value is None or math.isfinite(value):
        return None
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"


class StoredProgress(Progress, frozen=True):
    non_finite_return: NonFinite | None = None

    def restored(self) -> Progress:
        row = Progress(*astuple(self)[:-1])
        return replace(row, mean_return=float(self.non_finite_return)) if self.non_finite_return else row


def storable(row: Progress) -> Progress:
    if not all(map(math.isfinite, row.scalars.values())):
        row = replace(row, scalars={name: value for name, value in row.scalars.items() if math.isfinite(value)})
    name = non_finite_name(row.mean_return)
    return replace(StoredProgress(*astuple(row)), mean_return=None, non_finite_return=name) if name else row


class ProgressRecord(Record[Progress]):
    def __init__(self, path: Path) -> None:
        super().__init__(path, StoredProgress)

    def require(self) -> Progress:
        stored = super().require()
        assert isinstance(stored, StoredProgress)
        return stored.restored()

    def write(self, value: Progress) -> None:
        super().write(storable(value))
