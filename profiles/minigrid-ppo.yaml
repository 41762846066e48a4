version: 1
description: PPO on MiniGrid's grids of symbols; choose a task with -e. Needs the extra 'minigrid'.
workers: 1
steps: 200_000
env:
  id: minigrid:MiniGrid-DoorKey-5x5-v0
  batch: 16
  frames: 1
agent:
  name: ppo
  grid_convolutions: [{channels: 16, kernel: 3}]
  dense: [64]
  clip_rewards: false
  trace: true
  rollout: 128
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0.01
  value_weight: 0.5
  normalise_advantages: true
  ppo:
    epochs: 3
    minibatches: 8
    value_clip: null
    scale_rewards: false
optimizer:
  learning_rate: 1e-3
