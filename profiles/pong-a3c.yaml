version: 1
description: A3C with an LSTM on Pong, tuned for a small machine. Change -e for any Atari game.
steps: 2_000_000
env:
  id: PongDeterministic-v4
  batch: 16
  size: [40, 40]
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 24, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  dense: []
  memory: 64
  rollout: 10
  gamma: 0.96
  gae_lambda: 0.8
  value_weight: 2
  entropy_weight: 0.005
  normalise_advantages: true
optimizer:
  name: soap
  learning_rate: 3e-3
  half_rate_step: 330_000
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
