version: 1
description: R2D2 on Pong with central inference, tuned for a small machine.
workers: 2
steps: 2_000_000
return_window: 10
patience_steps: 1_000_000
env:
  id: PongDeterministic-v4
  batch: 16
  size: [40, 40]
  atari_rows: pong-playfield
agent:
  name: r2d2
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  activation: elu
  layer_norm: true
  trace: true
  rollout: 16
  gamma: 0.98
  r2d2:
    burn_in: 4
    head: 128
    target_every: 100
    epsilon_spread: 4
optimizer:
  name: soap
  half_rate_step: 1_000_000
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 2
learner:
  batch: 24
replay:
  capacity: 100_000
  warm_up: 10_000
