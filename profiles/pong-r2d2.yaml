version: 1
description: R2D2 on Pong with central inference, tuned for a small machine.
extend: pong-a3c
workers: 2
steps: 2_000_000
return_window: 10
patience_steps: 1_000_000
env:
  batch: 16
agent:
  name: r2d2
  rollout: 16
  r2d2:
    burn_in: 4
    n_step: 5
    head: 128
    target_every: 100
    epsilon_spread: 4
learner:
  batch: 24
replay:
  capacity: 100_000
  warm_up: 10_000
  ratio: 2
optimizer:
  learning_rate: 1e-3
  half_rate_step: 1_000_000
  beta1: 0.9
  max_gradient_norm: 2
