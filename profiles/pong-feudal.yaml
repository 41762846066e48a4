version: 1
description: FeUdal networks on Pong, tuned for a small machine. Change -e for any Atari game.
extend: pong-a3c
env:
  batch: 16
agent:
  name: feudal
  rollout: 16
  gamma: 0.98
  gae_lambda: 0.88
  entropy_weight: 0.01
  feudal:
    goal_size: 16
    embedding: 8
    horizon: 10
    manager_gamma: 0.99
    manager_weight: 0.3
    manager_rate: 0.1
    intrinsic_gamma: 0.9
    intrinsic_weight: 0.02
optimizer:
  learning_rate: 2.5e-3
  half_rate_step: 400_000
