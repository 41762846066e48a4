"""CartPole that misbehaves while a file named after the fault is in the working folder."""

import os
import time
from contextlib import suppress

from gymnasium.envs.classic_control import CartPoleEnv


def asked(fault):
    with suppress(FileNotFoundError):
        os.remove(f"{fault}-once")
        return True
    return os.path.exists(fault)


class Moody(CartPoleEnv):
    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        if asked("hang"):
            time.sleep(600)
        if asked("raise"):
            raise RuntimeError("the emulator broke")
        if not terminated and asked("nan"):  # no agent sees an episode's last observation
            observation = observation * float("nan")
        return observation, reward, terminated, *rest
