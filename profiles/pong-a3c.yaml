version: 1
description: A3C with an LSTM on Pong with sticky actions and the whole screen, tuned for a small machine.
steps: 2_000_000
patience_steps: 600_000
env:
  id: ALE/Pong-v5
  batch: 10
  size: [70, 40]
  frames: 3
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: [128]
  layer_norm: true
  memory: 64
  trace: true
  rollout: 32
  gamma: 0.98
  gae_lambda: 0.8
  value_weight: 0.5
  entropy_weight: 0.001
  # Standardised, the noise of rollouts that hold no mistake would shake a winning policy.
  normalise_advantages: false
optimizer:
  name: soap
  learning_rate: 1.7e-3
  anneal: true
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 0.3
