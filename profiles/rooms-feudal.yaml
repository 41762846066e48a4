version: 1
description: FeUdal in four large rooms with one distant reward, which its manager finds and its worker walks to.
workers: 1
threads: 1
steps: 400_000
patience_steps: 300_000
return_window: 100
env:
  id: rlaunch/FourRooms-v0
  batch: 8
agent:
  name: feudal
  dense: [64, 64]
  memory: 32
  normalise: false
  trace: true
  rollout: 80
  gamma: 0.99
  gae_lambda: 0.8
  value_weight: 1
  entropy_weight: 0.02
  feudal:
    goal_size: 3
    embedding: 8
    horizon: 10
    manager_memory: 32
    manager_gamma: 0.99
    manager_lambda: 0.97
    manager_weight: 10
    manager_value_weight: 10
    game_weight: 0
    intrinsic_weight: 0.5
    intrinsic_gamma: 0.85
    distance_weight: 0.1
    random_goals: 1
    random_goal_steps: 20
    random_goal_half_life: 300
optimizer:
  name: soap
  learning_rate: 2e-3
  beta2: 0.999
  epsilon: 1e-7
  max_gradient_norm: 50
