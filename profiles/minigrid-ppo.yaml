version: 1
description: PPO for MiniGrid's grids of symbols; choose a task with -e. Needs the extra 'minigrid'.
workers: 1
threads: 1
steps: 200_000
return_window: 100
env:
  id: minigrid:MiniGrid-DoorKey-5x5-v0
  batch: 16
  frames: 1
agent:
  name: ppo
  grid_convolutions: [{channels: 16, kernel: 2}, {channels: 16, kernel: 2}]
  dense: [64]
  trace: true
  scaled_reward_limit: 10
  rollout: 64
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0.01
  value_weight: 0.5
  normalise_advantages: false  # until a reward is found, this would magnify the critic's noise and end exploration
  ppo:
    epochs: 4
    minibatches: 4
    value_clip: null
optimizer:
  name: soap
  learning_rate: 2e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-8
