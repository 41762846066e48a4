version: 1
description: R2D2 on CartPole. A quick test of central inference and replay.
workers: 2
steps: 1_000_000
target_return: 450
return_window: 10
patience_steps: 200_000
env:
  id: CartPole-v1
  batch: 16
agent:
  name: r2d2
  dense: [64, 64]
  normalise: false
  memory: 32
  trace: true
  rollout: 8
  reward_scale: 0.1
  gamma: 0.99
  r2d2:
    burn_in: 2
    n_step: 5
    head: 32
    target_every: 4
    epsilon_spread: 3
    evaluation_envs: 2
learner:
  batch: 64
replay:
  capacity: 50_000
  warm_up: 1000
  ratio: 4
optimizer:
  name: soap
  learning_rate: 4e-3
  half_rate_step: 50_000
  beta2: 0.99
  epsilon: 1e-8
