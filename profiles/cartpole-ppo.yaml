version: 1
description: PPO on CartPole. A quick test of the synchronous loop.
workers: 2
steps: 1_000_000
target_return: 450
patience_steps: 100_000
env:
  id: CartPole-v1
  batch: 8
agent:
  name: ppo
  dense: [64, 64]
  rollout: 64
  gamma: 0.98
  gae_lambda: 0.9
  entropy_weight: 0.001
  normalise_advantages: true
  ppo:
    epochs: 4
    minibatches: 4
optimizer:
  learning_rate: 1e-3
