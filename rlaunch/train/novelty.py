"""`agent.curiosity.count_weight`: a bonus for seeing what few episodes have seen. It needs no model, and no torch.

A feature is a shade within a tile of the picture, or a coarse value of one number, as in width-based search (Lipovetzky
et al. 2015). When features show for the first time in an episode, the rarest pays 1 / sqrt(n), where n episodes have
shown it. What moves by itself soon pays nothing, while the player in a new place pays much.

Features are counted apart for each scene, since rooms share their shades, and for each number of rewards in the
episode so far, since the way back with a key is not the way there.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from rlaunch.envs.base import Array, Step
from rlaunch.runs.files import replacing

FORMAT = 1
TABLE_BITS = 20
TILES, SHADES = 20, 8  # along a side; of a byte
MAX_SCENES = 128
SCENE_SHARE = 0.1  # of its pixels, in which a frame may differ from its scene's first
_MIX = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplicative hash


class Novelty:
    """For one batch of environments, whose `observations` end in a frame of `frame_shape`."""

    def __init__(self, weight: float, frame_shape: tuple[int, ...], observations: Array) -> None:
        self._weight, self._shape, self._is_picture = weight, frame_shape, len(frame_shape) == 3
        places = np.indices(frame_shape)
        if self._is_picture:
            places[:2] = [
                place * TILES // max(side, TILES) for place, side in zip(places, frame_shape[:2], strict=False)
            ]
        self._places = np.ravel_multi_index(tuple(places), frame_shape).ravel()
        self._latest, batch = self._coarse(observations), len(observations)
        self.counts = np.zeros(2**TABLE_BITS, np.int32)
        self.scenes = self._latest[:1].copy()
        self._scene, self._rewards, self._earned = np.zeros(batch, int), np.zeros(batch, int), np.zeros(batch)
        self._seen = np.zeros((batch, 2**TABLE_BITS // 8), np.uint8)  # a bit for each feature
        self._context = np.full(batch, -1)

    def _coarse(self, observations: Array) -> Array:
        frames = observations[..., -self._shape[-1] :].reshape(len(observations), -1)
        if self._is_picture:
            return frames // (256 // SHADES)
        # Three binary digits of each number, whatever its size.
        return frames.clip(-6e4, 6e4).astype(np.float16).view(np.uint16) >> 7

    def _find_scenes(self, frames: Array) -> None:
        allowed = SCENE_SHARE * frames.shape[1]
        for slot in np.flatnonzero(np.count_nonzero(frames != self.scenes[self._scene], axis=1) > allowed):
            differences = np.count_nonzero(self.scenes != frames[slot], axis=1)
            self._scene[slot] = differences.argmin()
            if differences.min() > allowed and len(self.scenes) < MAX_SCENES:
                self._scene[slot], self.scenes = len(self.scenes), np.concatenate([self.scenes, frames[slot, None]])

    def bonuses(self, observations: Array, rewards: Array, starts: Array) -> Array:
        """From 0 to 1, for the step that led to each observation. An episode's first one earns nothing."""
        frames = self._coarse(observations)
        if self._is_picture:
            self._find_scenes(frames)
        self._rewards = (self._rewards + (rewards > 0)) * ~starts
        self._seen[starts] = 0
        context = self._rewards * MAX_SCENES + self._scene
        # Whatever has not changed was counted already.
        slots, pixels = np.nonzero((frames != self._latest) | (starts | (context != self._context))[:, None])
        self._latest, self._context = frames, context
        names = (context[slots] * frames.shape[1] + self._places[pixels]) << 9 | frames[slots, pixels]
        features = (names.astype(np.uint64) * _MIX >> np.uint64(64 - TABLE_BITS)).astype(int)
        is_new = self._seen[slots, features >> 3] >> (features & 7) & 1 == 0
        slots, features = np.divmod(np.unique(slots[is_new] << TABLE_BITS | features[is_new]), 2**TABLE_BITS)
        np.bitwise_or.at(self._seen, (slots, features >> 3), (1 << (features & 7)).astype(np.uint8))
        np.add.at(self.counts, features, 1)
        bonuses = np.zeros(len(frames))
        np.maximum.at(bonuses, slots, self.counts[features] ** -0.5)
        return bonuses * ~starts

    def rewarded(self, step: Step) -> Step:
        """With the bonus in its rewards. Its episodes keep their scores, and report their bonuses as `novelty`."""
        bonuses = self.bonuses(step.observations, step.rewards, step.terminated | step.truncated)
        self._earned += bonuses
        episodes = [one._replace(facts=one.facts | {"novelty": float(self._earned[one.slot])}) for one in step.episodes]
        self._earned[[episode.slot for episode in episodes]] = 0
        return step._replace(rewards=step.rewards + (self._weight * bonuses).astype(np.float32), episodes=episodes)

    def save(self, path: Path) -> None:
        with replacing(path) as file:
            features = np.flatnonzero(self.counts)
            np.savez(file, format=FORMAT, features=features, counts=self.counts[features], scenes=self.scenes)

    def load(self, path: Path) -> None:
        """The counts begin afresh if the file is missing, or was left unreadable by a power cut."""
        with suppress(FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile), np.load(path) as saved:
            self.counts[saved["features"]], self.scenes = saved["counts"], saved["scenes"]
