"""`run_sb3_atari.py GAME CPU_SECONDS SEED`: Stable-Baselines3 PPO with RL-Zoo3's Atari settings. Prints JSON.

The figures are from hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo. The game has sticky actions, as ours has, and the
learning rate and the clip range fall to 0 over the CPU time that the peer is given.
"""

import json
import resource
import sys
import time
from statistics import fmean

import ale_py
import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

game, seconds, seed = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
gymnasium.register_envs(ale_py)
torch.set_num_threads(1)  # its best for each CPU-second
env = VecFrameStack(make_atari_env(f"ALE/{game}-v5", n_envs=8, seed=seed, env_kwargs={"frameskip": 1}), 4)
began = time.process_time()


def share_left() -> float:
    return max(1 - (time.process_time() - began) / seconds, 0)


model = PPO(
    "CnnPolicy", env, lambda _: 2.5e-4 * share_left(), n_steps=128, batch_size=256, n_epochs=4,
    clip_range=lambda _: 0.1 * share_left(), ent_coef=0.01, vf_coef=0.5, stats_window_size=20, seed=seed, device="cpu",
)  # fmt: skip
model.learn(10**9, callback=lambda *_: share_left() > 0)
scores = [episode["r"] for episode in model.ep_info_buffer]
result = {"steps": model.num_timesteps, "cpu_seconds": time.process_time() - began}
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps(result | {"score": fmean(scores) if scores else None, "worker_mib": peak}))
