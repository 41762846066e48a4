version: 1
description: FeUdal on a small task whose one reward comes long after the actions that earn it.
extend: cartpole-a3c
steps: 200_000
target_return: 0.8
return_window: 100
env:
  id: rlaunch/DelayedWalk-v0
agent:
  name: feudal
  rollout: 20
  reward_scale: 1
  gamma: 0.99
  gae_lambda: 0.95
  entropy_weight: 0.08
  feudal:
    goal_size: 16
    embedding: 8
    horizon: 10
    manager_weight: 0.3
    intrinsic_gamma: 0.9
    intrinsic_weight: 0.02
optimizer:
  learning_rate: 1.5e-3
  half_rate_step: null
