version: 1
description: PPO on Procgen with a network that fits a laptop. Change -e for any of the 16 games. Needs `procgen`.
extend: procgen-ppo-paper
workers: null
steps: 4_000_000
patience_steps: 500_000
env:
  batch: 16
agent:
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  impala: []
  normalise: true
  trace: true
  rollout: 64
  gamma: 0.99
  gae_lambda: 0.9
  ppo:
    epochs: 2
    minibatches: 4
optimizer:
  name: soap
  learning_rate: 1e-3
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 1
