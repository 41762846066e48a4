"""An ordinary Stable-Baselines3 script. It knows nothing of rlaunch."""

import argparse

from stable_baselines3 import A2C

parser = argparse.ArgumentParser()
parser.add_argument("--logdir", default="runs")
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--lr", type=float, default=7e-4)
parser.add_argument("--seed", type=int)
args = parser.parse_args()

model = A2C("MlpPolicy", "CartPole-v1", args.lr, seed=args.seed, tensorboard_log=args.logdir, verbose=1)
model.learn(args.steps)
model.save(f"{args.logdir}/model")
