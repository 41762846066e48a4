version: 1
description: Curiosity in a small maze whose one reward is out of a random walk's reach. A quick test of ICM.
workers: 1
steps: 400_000
target_return: 0.8
return_window: 50
patience_steps: 400_000
env:
  id: rlaunch/SparseMaze-v0
  batch: 16
  size: [12, 24]
  frames: 1
agent:
  convolutions:
    - {channels: 8, kernel: 4, stride: 4}
  activation: elu
  dense: []
  memory: 32
  trace: true
  rollout: 16
  gamma: 0.98
  gae_lambda: 0.9
  value_weight: 1
  entropy_weight: 0.02
  normalise_advantages: true
  curiosity:
    variant: action
    features: 32
    hidden: 128
    loss_weight: 1
    forward_share: 0.03
    standardise_bonus: true
    bonus_weight: 0.015
optimizer:
  name: soap
  learning_rate: 2e-3
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 5
