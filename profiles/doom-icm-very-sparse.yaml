version: 1
description: Curiosity in MyWayHome, always starting in the room furthest from the goal.
steps: 5_000_000
return_window: 50
patience_steps: 3_000_000
env:
  id: doom-very-sparse
  batch: 16
  size: [30, 40]
  frames: 1
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 5, stride: 5}
    - {channels: 32, kernel: 2, stride: 2}
  dense: [64]
  activation: elu
  memory: 64
  layer_norm: true
  trace: true
  rollout: 32
  gae_lambda: 0.95
  entropy_weight: 4e-4
  value_weight: 1
  curiosity:
    variant: action
    convolutions:
      - {channels: 16, kernel: 5, stride: 5}
      - {channels: 16, kernel: 2, stride: 2}
    hidden: 64
    loss_weight: 0.1
    bonus_weight: 1e-3
    standardise_bonus: true
optimizer:
  name: soap
  half_rate_step: 1_000_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
