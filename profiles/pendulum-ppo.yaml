version: 1
description: PPO on Pendulum. A quick test of continuous actions.
workers: 1
threads: 1
steps: 150_000
target_return: -200
return_window: 50
patience_steps: 100_000
env:
  id: Pendulum-v1
  batch: 16
agent:
  name: ppo
  dense: [64, 64]
  activation: tanh
  normalise: running
  trace: true
  rollout: 64
  gamma: 0.95
  gae_lambda: 0.95
  entropy_weight: 0
  value_weight: 0.5
  normalise_advantages: true
  ppo:
    epochs: 5
    minibatches: 4
    value_clip: null
    separate_critic: true
optimizer:
  name: soap
  learning_rate: 2e-3
  anneal: true
  beta2: 0.99
  epsilon: 1e-8
  max_gradient_norm: 1
