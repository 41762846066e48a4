version: 1
description: V-trace (IMPALA) on Pong with central inference, tuned for a small machine.
extend: pong-a3c
workers: 4
steps: 3_000_000
agent:
  name: vtrace
  entropy_weight: 0.01
learner:
  batch: 20
optimizer:
  learning_rate: 2e-3
  half_rate_step: 700_000
