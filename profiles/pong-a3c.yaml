version: 1
description: A3C with an LSTM on Pong, tuned for a small machine.
steps: 2_000_000
patience_steps: 400_000
env:
  id: PongDeterministic-v4
  batch: 10
  atari_rows: pong-playfield
  size: [40, 40]
agent:
  name: a3c
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  dense: [128]
  layer_norm: true
  trace: true
  rollout: 32
  gamma: 0.98
  gae_lambda: 0.9
  value_weight: 0.4
  entropy_weight: 0.0007
  # Standardised, the noise of rollouts that hold no mistake would shake a winning policy.
  normalise_advantages: false
optimizer:
  name: soap
  learning_rate: 2e-3
  beta1: 0.8
  half_rate_step: 400_000
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 0.3
