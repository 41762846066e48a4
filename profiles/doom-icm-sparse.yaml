version: 1
description: Curiosity in MyWayHome, always starting far from the goal.
steps: 4_000_000
return_window: 50
patience_steps: 3_000_000
env:
  id: doom-sparse
  batch: 12
  size: [40, 40]
  frames: 1
agent:
  name: a3c
  # This start takes a larger network and fewer features than the dense and the very sparse one.
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: []
  activation: elu
  trace: true
  rollout: 32
  gae_lambda: 0.95
  entropy_weight: 4e-4
  value_weight: 1
  curiosity:
    variant: action
    convolutions:
      - {channels: 16, kernel: 4, stride: 4}
      - {channels: 16, kernel: 4, stride: 2}
    features: 32
    hidden: 128
    loss_weight: 0.1
    # Much more, and these few features collapse before the inverse model has learned anything.
    forward_share: 0.03
    bonus_weight: 1e-3
    standardise_bonus: true
optimizer:
  name: soap
  half_rate_step: 1_000_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
