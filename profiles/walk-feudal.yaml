version: 1
description: FeUdal on a small task whose one reward comes long after the actions that earn it.
workers: 2
steps: 200_000
target_return: 0.8
return_window: 100
patience_steps: 100_000
env:
  id: rlaunch/DelayedWalk-v0
  batch: 16
agent:
  name: feudal
  dense: [64]
  memory: 32
  gae_lambda: 0.95
  entropy_weight: 0.08
  value_weight: 2
  normalise_advantages: true
  feudal:
    goal_size: 16
    embedding: 8
    intrinsic_gamma: 0.9
    manager_weight: 0.3
optimizer:
  name: soap
  learning_rate: 1.5e-3
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
