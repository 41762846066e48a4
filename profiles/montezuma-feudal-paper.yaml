version: 1
description: FeUdal with the settings of its paper, on Montezuma's Revenge. It has not been shown to learn.
steps: 200_000_000
patience_steps: 50_000_000
env:
  id: MontezumaRevengeDeterministic-v4
  batch: 1
  size: [84, 84]
  frames: 1
  colour: true
agent:
  name: feudal
  convolutions:
    - {channels: 16, kernel: 8, stride: 4}
    - {channels: 32, kernel: 4, stride: 2}
  activation: relu
  dense: [256]
  memory: 256
  normalise: false
  rollout: 400
  gamma: 0.99
  gae_lambda: 1
  entropy_weight: 3e-4  # the paper draws it from 1e-4 to 1e-3
  reduction: sum
  feudal:
    goal_size: 256
    embedding: 16
    horizon: 10
    manager_gamma: 0.999
    intrinsic_gamma: 0.99
    intrinsic_weight: 0.5  # the paper draws it from 0 to 1
    random_goals: 0.05  # the paper says only "a small probability"
    random_goal_steps: 1
server:
  gradients_per_update: 1
optimizer:
  name: adam
  beta1: 0  # which makes it RMSProp
  beta2: 0.99
  learning_rate: 1e-4  # the paper draws it from 3e-5 to 3e-4
  half_rate_step: 200_000_000
  max_gradient_norm: 40
