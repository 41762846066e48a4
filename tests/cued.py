"""A task for each kind of action, which only an agent that normalises and learns from cut-off steps can solve."""

import gymnasium
import numpy as np
from gymnasium import spaces

# Each kind's space, and the right action for each of the two cues.
ACTIONS = {
    "discrete": (spaces.Discrete(3, start=5), (5, 7)),
    "box": (spaces.Box(np.float32([0, -30]), np.float32([10, -10])), ([2, -14], [8, -26])),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[1, -1]), ([1, 1], [2, -1])),
    "multi_binary": (spaces.MultiBinary(2), ([0, 1], [1, 0])),
}
CENTRE, SPREAD, PRIZE = 1000, 0.5, 500


class Cued(gymnasium.Env):
    """Only the step that the time limit cuts off pays. Ignoring the cue earns at most half the prize."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, kind="box", length=2):
        self.action_space, self._answers = ACTIONS[kind]
        self._length = length

    def _observe(self):
        self._cue = int(self.np_random.integers(2))
        return np.float32([CENTRE + SPREAD * (2 * self._cue - 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self._time += 1
        answer, is_last = self._answers[self._cue], self._time == self._length
        if isinstance(self.action_space, spaces.Box):
            merit = 1 - np.abs((action - answer) / [5, 10]).mean()
        else:
            merit = np.mean(np.equal(action, answer))
        return self._observe(), PRIZE * float(merit) * is_last, False, is_last, {}
