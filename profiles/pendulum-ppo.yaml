version: 1
description: PPO on Pendulum. A quick test of continuous actions.
extend: mujoco-ppo
steps: 150_000
target_return: -200
return_window: 50
patience_steps: 100_000
env:
  id: Pendulum-v1
agent:
  rollout: 64
  gamma: 0.95
  entropy_weight: 0
  ppo:
    epochs: 5
optimizer:
  learning_rate: 2e-3
