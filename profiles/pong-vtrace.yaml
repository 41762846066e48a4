version: 1
description: V-trace (IMPALA) on Pong with central inference, tuned for a small machine.
extend: pong-a3c
workers: 4
steps: 3_000_000
agent:
  name: vtrace
  dense: []
  layer_norm: false
  rollout: 20
  gamma: 0.99
  gae_lambda: 0.92
  entropy_weight: 0.01
  value_weight: 3
  normalise_advantages: true
learner:
  batch: 20
optimizer:
  epsilon: 1e-7
  max_gradient_norm: 2
  half_rate_step: 700_000
