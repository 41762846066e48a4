version: 1
description: A3C in Doom's MyWayHome from 17 random starts, with no curiosity. Needs the extra `doom`.
extend: pong-a3c
steps: 4_000_000
return_window: 50
patience_steps: 1_000_000
env:
  id: doom-dense
  batch: 16
  size: [30, 40]
  frames: 1
agent:
  convolutions:
    - {channels: 16, kernel: 5, stride: 5}
    - {channels: 32, kernel: 2, stride: 2}
  dense: [64]
  memory: 64
  gamma: 0.99
  gae_lambda: 0.95
  value_weight: 1
  # Most rollouts hold no reward. Standardised, their noise would drown the few that reach the goal.
  normalise_advantages: false
  entropy_weight: 0.0004
  curiosity:
    convolutions:
      - {channels: 16, kernel: 5, stride: 5}
      - {channels: 16, kernel: 2, stride: 2}
    hidden: 64
    # With features of a fixed length, the agent stays near the very sparse start.
    features: null
    loss_weight: 0.1
    standardise_bonus: true
    bonus_weight: 0.001
optimizer:
  epsilon: 1e-7
  max_gradient_norm: 2
  learning_rate: 1e-3
  half_rate_step: 1_000_000
