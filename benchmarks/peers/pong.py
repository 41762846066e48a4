"""Pong for the peers, and a record of the steps and scores that they get. Runs in the peers' own venvs."""

import os
from typing import Any

import cv2
import gymnasium
import numpy as np
from ale_py import ALEInterface, LoggerMode

REPORT_EVERY = 20


class SmallPong(gymnasium.Env):
    """The rules and crop of rlaunch's input, two frames at 42x42, with no costly wrapper in between."""

    observation_space = gymnasium.spaces.Box(0, 255, (2, 42, 42), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def __init__(self) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._ale = ALEInterface()
        self._ale.setInt("frame_skip", 4)
        self._ale.setFloat("repeat_action_probability", 0)
        self._ale.loadROM(os.environ["PONG_ROM"])
        self._buttons = self._ale.getMinimalActionSet()
        self._screen, self._previous = np.empty((210, 160), np.uint8), np.zeros((42, 42), np.uint8)

    def _observe(self) -> np.ndarray:
        self._ale.getScreenGrayscale(self._screen)
        half = cv2.resize(self._screen[34:194], (80, 80), interpolation=cv2.INTER_AREA)
        older, self._previous = self._previous, cv2.resize(half, (42, 42))
        return np.stack([older, self._previous])

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        self._ale.reset_game()
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self._ale.act(self._buttons[action])
        return self._observe(), float(reward), self._ale.game_over(), False, {}


class Reported(gymnasium.Wrapper):
    """Appends a byte to one file for every step, and a line to another for every game."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._steps, self._score = 0, 0.0

    def _append(self, name: str, text: str) -> None:
        with open(os.path.join(os.environ["PEER_FOLDER"], name), "a") as file:
            file.write(text)

    def step(self, action: int) -> tuple:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._steps, self._score = self._steps + 1, self._score + reward
        if self._steps % REPORT_EVERY == 0:
            self._append("steps", "." * REPORT_EVERY)
        if terminated or truncated:
            self._append("scores", f"{self._score}\n")
            self._score = 0.0
        return result
