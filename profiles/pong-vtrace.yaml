version: 1
description: V-trace (IMPALA) on Pong with central inference, tuned for a small machine.
workers: 4
steps: 3_000_000
patience_steps: 400_000
env:
  id: PongDeterministic-v4
  batch: 10
  size: [40, 40]
  atari_rows: pong-playfield
agent:
  name: vtrace
  convolutions:
    - {channels: 16, kernel: 4, stride: 4}
    - {channels: 32, kernel: 3}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
    - {channels: 32, kernel: 3, stride: 2, padding: 1}
  dense: []
  activation: elu
  trace: true
  value_weight: 3
  normalise_advantages: true
optimizer:
  name: soap
  learning_rate: 2e-3
  half_rate_step: 700_000
  beta1: 0.8
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
learner:
  batch: 20
