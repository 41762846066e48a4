version: 1
description: A3C on CartPole. Learns in under a minute, so it is a quick test of a machine.
workers: 2
steps: 1_000_000
target_return: 450
patience_steps: 100_000
env:
  id: CartPole-v1
  batch: 16
agent:
  dense: [64]
  memory: 32
  rollout: 16
  reward_scale: 0.02
  gamma: 0.98
  gae_lambda: 0.9
  value_weight: 2
  entropy_weight: 0.005
  normalise_advantages: true
optimizer:
  name: soap
  learning_rate: 3e-3
  half_rate_step: 100_000
  beta2: 0.99
  epsilon: 1e-7
  max_gradient_norm: 2
