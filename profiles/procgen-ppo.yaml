version: 1
description: PPO on Procgen with a network that fits a laptop. Change -e for any of the 16 games. Needs `procgen`.
extend: procgen-ppo-paper
workers: null
steps: 3_000_000
patience_steps: 500_000
env:
  batch: 16
  frames: 2  # what moves stands out from the background
agent:
  convolutions:
    # Sprites are a few pixels wide. Small patches and pooling tell them apart far sooner than strides do.
    - {channels: 16, kernel: 2, stride: 2, pool: 2}
    - {channels: 32, kernel: 3, padding: 1, pool: 2}
    - {channels: 32, kernel: 3, padding: 1}
    - {channels: 64, kernel: 3, padding: 1}
  impala: []
  global_pool: true  # so that what is learned in one place holds in every other
  layer_norm: true
  initial_weights: orthogonal
  normalise: true
  rollout: 64
  gamma: 0.99
  gae_lambda: 0.88
  entropy_weight: 0.004
  # The critic teaches the shared layers to see. At the paper's 0.25, the policy's noisy gradient drowns it.
  value_weight: 5
  ppo:
    epochs: 2
    minibatches: 4
    value_clip: null
    critic_lambda: 0.92
    scale_gamma: null
    normalise_over: batch
    bootstrap_time_limits: true
learner:
  precision: auto
optimizer:
  name: soap
  learning_rate: 1.5e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 5
