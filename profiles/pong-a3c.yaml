version: 1
description: A3C with an LSTM on Pong, tuned for a small machine.
steps: 2_000_000
patience_steps: 400_000
env:
  id: PongDeterministic-v4
  batch: 10
  size: [40, 40]
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  dense: []
  memory: 128
  trace: true
  rollout: 20
  gamma: 0.99
  gae_lambda: 0.92
  value_weight: 3
  entropy_weight: 0.005
  normalise_advantages: true
optimizer:
  name: soap
  learning_rate: 1.5e-3
  beta1: 0.8
  half_rate_step: 1_000_000
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
