"""Where a central learner's batches come from: straight from the actors, or through a replay buffer."""

from collections import deque
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rlaunch.algos.agent import ReplayAgent, with_normalised_rewards
from rlaunch.algos.rollout import Rollout, side_by_side
from rlaunch.config.schema import Profile, ReplaySettings
from rlaunch.envs.base import Array, Spaces

MIN_PRIORITY = 1e-6


class Replay:
    """Prioritised replay of sequences (Schaul et al. 2016), with each frame stored once.

    Frames lie in a ring, numbered as they come. Each knows the frame before it in its episode, from which stacks
    are rebuilt. A sequence holds its frames' numbers, and goes when the oldest is overwritten. The final frame of a
    truncated episode is in the ring too, and the frame before it knows its number.
    """

    def __init__(
        self, settings: ReplaySettings, spaces: Spaces, stack: int, length: int, stride: int, seed: int
    ) -> None:
        self._settings, self._stack, self._length = settings, stack, length
        self._width, self._random = spaces.shape[-1] // stack, np.random.default_rng(seed)
        shape = (settings.capacity, *spaces.shape[:-1], self._width)
        self.frames = np.empty(shape, np.uint8 if spaces.is_image else np.float32)
        self._before = np.empty(settings.capacity, np.int64)
        self._final = np.zeros(settings.capacity, np.int64)  # only set for the frame before a final one
        self._written = self._sequences = 0
        slots = settings.capacity // stride + 1
        self._columns: list[Array] = []  # [slots, ...] for each part of a sequence
        self._oldest, self._weights = np.zeros(slots, np.int64), np.zeros(slots)
        self._sampled: Array = np.empty(0, np.int64)
        self._sampled_oldest = self._sampled

    @property
    def stored(self) -> int:
        return min(self._written, len(self.frames))

    def store(self, rollout: Rollout, first: Array | None) -> Array:
        """The numbers `[T+1, B]` of a rollout's frames. `first` are those of its first step, if it is stored."""
        skipped, capacity = int(first is not None), len(self.frames)
        frames = rollout.observations.numpy()[skipped:, ..., -self._width :]
        new = self._written + np.arange(frames.shape[0] * frames.shape[1]).reshape(frames.shape[:2])
        self._written += new.size
        numbers = new if first is None else np.concatenate([first[None], new])
        before = np.where(rollout.starts.numpy(), numbers, np.concatenate([numbers[:1], numbers[:-1]]))
        self.frames[new % capacity], self._before[new % capacity] = frames, before[skipped:]
        if rollout.final_observations is not None:
            cut = numbers[:-1][rollout.truncated.numpy()]
            finals = self._written + np.arange(len(cut))
            self._written += len(cut)
            self.frames[finals % capacity] = rollout.final_observations.numpy()[..., -self._width :]
            self._before[finals % capacity], self._final[cut % capacity] = cut, finals
        return numbers

    def _stacks(self, numbers: Array) -> list[Array]:
        """For each frame of the stacks that end in `numbers`, oldest first, its numbers."""
        layers = [numbers]
        while len(layers) < self._stack:
            earlier = self._before[layers[0] % len(self.frames)]
            layers.insert(0, np.minimum(earlier, layers[0]))
        return layers

    def _observations(self, numbers: Array) -> Tensor:
        stacks = np.empty((*numbers.shape, *self.frames.shape[1:-1], self._stack * self._width), self.frames.dtype)
        for depth, layer in enumerate(self._stacks(numbers)):
            stacks[..., depth * self._width : (depth + 1) * self._width] = self.frames[layer % len(self.frames)]
        return torch.from_numpy(stacks)

    def _set_priorities(self, slots: Array, priorities: Tensor) -> None:
        sound = priorities.nan_to_num(0, 0, 0).numpy().astype(float) + MIN_PRIORITY
        self._weights[slots] = sound**self._settings.priority_exponent

    def _is_whole(self, slots: Array | slice) -> Array:
        return self._oldest[slots] >= self._written - len(self.frames)

    def _draw(self, count: int) -> Array:
        filled = min(self._sequences, len(self._weights))
        if self._settings.priority_exponent:
            weights = self._weights[:filled] * self._is_whole(slice(filled))
            return self._random.choice(filled, count, p=weights / weights.sum())
        # Without priorities, the time does not grow with the buffer.
        slots = self._random.integers(filled, size=count)
        while (broken := ~self._is_whole(slots)).any():
            slots[broken] = self._random.integers(filled, size=broken.sum())
        return slots

    def add(self, sequence: Rollout, numbers: list[Array], priorities: Tensor) -> None:
        """`numbers` are what `store` gave for each rollout that the sequences span."""
        joined = np.concatenate([numbers[0][:1], *(part[1:] for part in numbers)])[: self._length + 1]
        timed = (joined, *(part.numpy() for part in sequence[1:5]))
        parts = [*(part.swapaxes(0, 1) for part in timed), *(part.numpy() for part in sequence.state)]
        self._columns = self._columns or [np.empty((len(self._weights), *p.shape[1:]), p.dtype) for p in parts]
        slots = (self._sequences + np.arange(len(priorities))) % len(self._weights)
        self._sequences += len(slots)
        for column, part in zip(self._columns, parts, strict=True):
            column[slots] = part
        self._oldest[slots] = self._stacks(joined[0])[0]
        self._set_priorities(slots, priorities)

    def has_sequences(self) -> bool:
        """The newest one nearly always is whole, which spares looking at all."""
        newest, filled = (self._sequences - 1) % len(self._weights), slice(self._sequences)
        return self._sequences > 0 and any(self._is_whole(slots).any() for slots in (slice(newest, newest + 1), filled))

    def sample(self, count: int) -> Rollout:
        """In proportion to priority^alpha. The importance weights are scaled so that the batch's largest is 1."""
        self._sampled = slots = self._draw(count)
        self._sampled_oldest = self._oldest[slots]
        importance = (self._weights[slots].min() / self._weights[slots]) ** self._settings.importance_exponent
        numbers, *timed = (np.ascontiguousarray(column[slots].swapaxes(0, 1)) for column in self._columns[:5])
        starts, actions, rewards, truncated = map(torch.from_numpy, timed)
        state = tuple(torch.from_numpy(column[slots]) for column in self._columns[5:])
        weights = torch.from_numpy(importance).float()
        cut = numbers[:-1][truncated.numpy()]
        finals = self._observations(self._final[cut % len(self.frames)]) if len(cut) else None
        sequences = Rollout(self._observations(numbers), starts, actions, rewards, truncated, state)
        return sequences._replace(weights=weights, final_observations=finals)

    def reprioritise(self, priorities: Tensor) -> None:
        """Of the latest sample, unless a newer sequence has taken the place."""
        unchanged = self._oldest[self._sampled] == self._sampled_oldest
        self._set_priorities(self._sampled[unchanged], priorities[unchanged])

    def _layout(self) -> list[float]:
        return [*self.frames.shape, len(self._weights), self._length, self._settings.priority_exponent]

    def contents(self) -> dict[str, Any]:
        """Views of what is filled, since a copy might not fit in memory."""
        by_frame = [array[: self.stored] for array in (self.frames, self._before, self._final)]
        by_sequence = [array[: self._sequences] for array in (self._oldest, self._weights, *self._columns)]
        arrays = {"by_frame": by_frame, "by_sequence": by_sequence}
        return {"layout": self._layout(), "counts": [self._written, self._sequences], **arrays}

    def restore(self, contents: dict[str, Any]) -> None:
        if contents["layout"] != self._layout():
            raise ValueError("its capacity, sequences or priorities were set otherwise")
        by_frame, by_sequence = contents["by_frame"], contents["by_sequence"]
        self._columns = [np.empty((len(self._weights), *saved.shape[1:]), saved.dtype) for saved in by_sequence[2:]]
        arrays = (self.frames, self._before, self._final, self._oldest, self._weights, *self._columns)
        for array, saved in zip(arrays, (*by_frame, *by_sequence), strict=True):
            array[: len(saved)] = saved
        self._written, self._sequences = contents["counts"]


class BatchSource(Protocol):
    def add(self, source: object, rollout: Rollout) -> None:
        """Rollouts of one `source` follow each other without a gap."""

    def is_ahead(self) -> bool:
        """Whether the actors must wait for the learner."""

    def take(self) -> Rollout | None: ...

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        """Takes the scalars of the loss of the latest batch, and may add its own."""


class Queue:
    """Every rollout is learned from once, in batches of at least `batch` environments."""

    def __init__(self, batch: int) -> None:
        self._batch, self._rollouts, self._columns = batch, deque[Rollout](), 0

    def add(self, source: object, rollout: Rollout) -> None:
        self._rollouts.append(rollout)
        self._columns += rollout.actions.shape[1]

    def is_ahead(self) -> bool:
        return self._columns >= 2 * self._batch

    def take(self) -> Rollout | None:
        if self._columns < self._batch:
            return None
        taken, enough = [], self._columns - self._batch
        while self._columns > enough:
            taken.append(self._rollouts.popleft())
            self._columns -= taken[-1].actions.shape[1]
        return side_by_side(taken)

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        pass


def _in_sequence(rollouts: list[Rollout], length: int) -> Rollout:
    """The first `length` steps of rollouts that follow each other, without their observations."""
    first = rollouts[0]
    starts = torch.cat([first.starts[:1], *(rollout.starts[1:] for rollout in rollouts)])[: length + 1]
    parts = zip(*((r.actions, r.rewards, r.truncated, r.outputs) for r in rollouts), strict=True)
    actions, rewards, truncated, outputs = (torch.cat(part)[:length] for part in parts)
    return Rollout(torch.empty(0), starts, actions, rewards, truncated, first.state, outputs)


class Replayed:
    """Cuts each actor's play into overlapping sequences, and holds the replay ratio."""

    def __init__(self, agent: ReplayAgent, profile: Profile, frames: int) -> None:
        assert profile.seed is not None
        self._agent, self._settings = agent, profile.replay
        self._exploring, self._length = slice(agent.evaluation_envs, None), agent.burn_in + agent.settings.rollout
        self._batch, self._stride = profile.learner.batch, agent.settings.rollout
        self.replay = Replay(profile.replay, agent.spaces, frames, self._length, self._stride, profile.seed)
        self._recent: WeakKeyDictionary[object, list[tuple[Rollout, Array]]] = WeakKeyDictionary()
        self._last_frames: WeakKeyDictionary[object, Array] = WeakKeyDictionary()
        self._owed = 0.0  # steps to replay before the ratio is met
        self._added = self._replayed = 0

    def add(self, source: object, rollout: Rollout) -> None:
        rollout, recent = rollout.columns(self._exploring), self._recent.setdefault(source, [])
        places = self.replay.store(rollout, self._last_frames.get(source))
        self._last_frames[source] = places[-1]
        recent.append((rollout._replace(observations=torch.empty(0), final_observations=None), places))
        if self.replay.stored >= self._settings.warm_up:
            self._owed += self._settings.ratio * rollout.rewards.numel()
            self._added += rollout.rewards.numel()
        if len(recent) * self._stride >= self._length:
            sequence = _in_sequence([part for part, _ in recent], self._length)
            priorities = self._agent.first_priorities(with_normalised_rewards(self._agent, sequence))
            self.replay.add(sequence, [steps for _, steps in recent], priorities)
            del recent[0]

    def is_ahead(self) -> bool:
        return self._owed >= 2 * self._batch * self._stride and self.replay.has_sequences()

    def take(self) -> Rollout | None:
        if self._owed < self._batch * self._stride or not self.replay.has_sequences():
            return None
        self._owed -= self._batch * self._stride
        self._replayed += self._batch * self._stride
        return self.replay.sample(self._batch)

    def note_loss(self, scalars: dict[str, Tensor]) -> None:
        if "priorities" in scalars:
            self.replay.reprioritise(scalars.pop("priorities").cpu())
        scalars["replay_ratio"] = torch.tensor(self._replayed / self._added)
        scalars["replay_steps"] = torch.tensor(self.replay.stored)
