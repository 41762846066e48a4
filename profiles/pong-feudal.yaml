version: 1
description: FeUdal networks on Pong, tuned for a small machine.
extend: pong-a3c
env:
  batch: 16
agent:
  name: feudal
  dense: []
  layer_norm: false
  rollout: 20
  gamma: 0.98
  gae_lambda: 0.88
  entropy_weight: 0.01
  value_weight: 3
  normalise_advantages: true
  feudal:
    goal_size: 4
    embedding: 8
    horizon: 5
    manager_memory: 32
    manager_gamma: 0.99
    manager_lambda: 0.95
    manager_rate: 0.3
    intrinsic_gamma: 0.9
    intrinsic_weight: 0.2
    standardise_intrinsic: true
    distance_weight: 0.1
    random_goals: 0.5
    random_goal_steps: 15
    random_goal_half_life: 150
optimizer:
  epsilon: 1e-7
  max_gradient_norm: 2
  learning_rate: 2.5e-3
