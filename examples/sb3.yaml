# From the repository's root: rlaunch up examples/sb3.yaml
version: 1
description: A Stable-Baselines3 script, followed through its TensorBoard events.
steps: 50_000
vars:
  lr: 7e-4
metrics:
  tag: rollout/ep_rew_mean
processes:
  train:
    command: python examples/sb3_cartpole.py --logdir {run_dir} --steps {steps} --lr {vars.lr} --seed {seed}
