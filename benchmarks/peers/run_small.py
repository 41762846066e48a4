"""`run_small.py JSON`: Stable-Baselines3 or sbx-rl on a small task. Prints its steps, CPU-seconds and return as JSON.

The first `warm_up` steps, which hold sbx-rl's compilation, are not counted.
"""

import importlib
import json
import sys
import time
from statistics import fmean

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

given = json.loads(sys.argv[1])
settings = {
    name: (lambda left, first=float(value[4:]): left * first) if str(value).startswith("lin_") else value
    for name, value in given["settings"].items()
}
wrapper = importlib.import_module("minigrid.wrappers").FlatObsWrapper if "MiniGrid" in given["task"] else None
env = make_vec_env(given["task"], settings.pop("n_envs", 1), given["seed"], wrapper_class=wrapper)
env = VecNormalize(env, gamma=settings.get("gamma", 0.99)) if settings.pop("normalize", False) else env
settings |= {"stats_window_size": given["window"]} if "window" in given else {}
torch.set_num_threads(1)  # its best for each CPU-second
algorithm = getattr(importlib.import_module(given["library"]), given["algorithm"])
model = algorithm("MlpPolicy", env, seed=given["seed"], **settings)


def mean_return() -> float | None:
    episodes = model.ep_info_buffer
    return fmean(episode["r"] for episode in episodes) if len(episodes) == episodes.maxlen else None


class Stop(BaseCallback):
    has_reached = had_ends = False

    def _on_step(self) -> bool:
        if "target" in given and self.had_ends and (mean := mean_return()) is not None:
            self.has_reached = mean >= given["target"]
        self.had_ends = self.locals["dones"].any()  # their returns are recorded after this call
        return not self.has_reached and time.process_time() - began < given.get("seconds", float("inf"))


if warm_up := given.get("warm_up"):
    model.learn(warm_up)
first_step, began, stop = model.num_timesteps, time.process_time(), Stop()
model.learn(given["steps"], stop, reset_num_timesteps=not warm_up)
result = {"steps": model.num_timesteps - first_step, "seconds": time.process_time() - began}
print(json.dumps(result | {"score": mean_return(), "has_reached": stop.has_reached}))
