"""Keeping where a worker's games have been, so that a restart or a resume does not begin with an empty map."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from rlaunch.envs.base import Game
from rlaunch.runs.files import Record
from rlaunch.runs.records import Visits

FIRST_SAVE_SECONDS, SAVE_SECONDS = 1.0, 10.0


class VisitKeeper:
    def __init__(self, record: Record[Visits], games: Sequence[Game]) -> None:
        self._record, self._games = record, games
        empty = games[0].visits()
        self._due = math.inf if empty is None else time.monotonic() + FIRST_SAVE_SECONDS
        if empty is not None and (earlier := record.read()):
            for game, counts in zip(games, earlier.counts, strict=False):  # a resume may change the batch
                if len(counts) == empty.size:
                    game.add_visits(np.reshape(counts, empty.shape))

    def save_if_due(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + SAVE_SECONDS
            with suppress(OSError):  # the keeper reports a full disk
                self._record.write(Visits([np.ravel(game.visits()).tolist() for game in self._games]))  # type: ignore[arg-type]
