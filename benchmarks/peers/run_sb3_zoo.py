"""`run_sb3_zoo.py TASK STEPS SEED`: Stable-Baselines3 PPO with RL-Zoo3's settings. Prints JSON.

The figures are from hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo, where the tasks have the version v3.
"""

import json
import sys
import time
from statistics import fmean

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

KEYS = (
    "batch_size", "n_epochs", "learning_rate", "gamma", "gae_lambda", "clip_range", "ent_coef", "vf_coef",
    "max_grad_norm",
)  # fmt: skip
TUNED = {
    "HalfCheetah": (64, 20, 2.0633e-05, 0.98, 0.92, 0.1, 0.000401762, 0.58096, 0.8),
    "Hopper": (32, 5, 9.80828e-05, 0.999, 0.99, 0.2, 0.00229519, 0.835671, 0.7),
    "Walker2d": (32, 20, 5.05041e-05, 0.99, 0.95, 0.1, 0.000585045, 0.871923, 1),
    "Humanoid": (256, 5, 3.56987e-05, 0.95, 0.9, 0.3, 0.00238306, 0.431892, 2),
}
WIDE = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [256, 256]}
SETTINGS = {name: dict(zip(KEYS, values, strict=True), n_steps=512) for name, values in TUNED.items()}
SETTINGS |= {name: SETTINGS[name] | {"policy_kwargs": WIDE} for name in ("HalfCheetah", "Hopper", "Humanoid")}
SETTINGS |= {"Ant": {}, "Swimmer": {"gamma": 0.9999}}

task, steps, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if (settings := SETTINGS.get(task.partition("-")[0])) is None:
    sys.exit(f"RL-Zoo3's settings are listed here only for {', '.join(SETTINGS)}.")
torch.set_num_threads(1)  # its best for each CPU-second
env = VecNormalize(make_vec_env(task, seed=seed), gamma=settings.get("gamma", 0.99))
model = PPO("MlpPolicy", env, seed=seed, device="cpu", stats_window_size=20, **settings)
began = time.process_time()
model.learn(steps)
scores = [episode["r"] for episode in model.ep_info_buffer]
result = {"steps": model.num_timesteps, "cpu_seconds": time.process_time() - began}
print(json.dumps(result | {"mean_return": fmean(scores) if scores else None}))
